package repair

import "strings"

func textOf(body []byte) string { return strings.TrimPrefix(string(body), "\uFEFF") }

// mendBody lists the changes for a body that fails the checks of its command.
func (s *search) mendBody(c Command) []change {
	if root := parse(textOf(c.Body)); root != nil && root.isString() {
		if inner := parse(unquote(root.raw)); inner != nil {
			return []change{change{to: c}.rewrite(certain(DoubleEncoded, "the body is JSON inside a JSON string"), inner.String())}
		}
	}
	return nil
}

func (s *search) unseenByRules(d *draft) string {
	if parse(textOf(d.to.Body)) == nil {
		return "the body is not well formed"
	}
	return ""
}

func objectIn(answer []byte) (string, bool) {
	root := parse(string(answer))
	return string(answer), root != nil && root.isObject()
}
