// Library lends books. It is the service that docs/tutorial.md builds.
package main

import (
	"github.com/settle/settle"
	"github.com/settle/settle/dev"
)

func main() { settle.Main(app(printMail), dev.Command()) }

func app(send mailer) *settle.App { return settle.NewApp(books(), loans(), reminders(send)) }
