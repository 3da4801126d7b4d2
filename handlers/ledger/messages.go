package ledger

// Open creates an account.
type Open struct {
	Owner    string `json:"owner" min:"1" personal:"true"`
	Currency string `json:"currency,omitempty" enum:"USD,EUR,GBP" default:"USD"`
}

// Deposit adds money to an account.
type Deposit struct {
	Amount    int64  `json:"amount" min:"1" doc:"In minor units, such as cents."`
	Reference string `json:"reference,omitempty"`
}

// Withdraw takes money from an account.
type Withdraw struct {
	Amount    int64  `json:"amount" min:"1" doc:"In minor units, such as cents."`
	Reference string `json:"reference,omitempty"`
}

// Transfer moves money to another account in the same currency. Both accounts
// change, or neither does.
type Transfer struct {
	To        string `json:"to" min:"1" doc:"The id of the receiving account."`
	Amount    int64  `json:"amount" min:"1" doc:"In minor units, such as cents."`
	Reference string `json:"reference,omitempty"`
}

// Close closes an empty account for good.
type Close struct{}

// Opened is the first event of every account.
type Opened struct {
	Owner    string `json:"owner" personal:"true"`
	Currency string `json:"currency"`
}

// Deposited records money that came in, by a deposit or a transfer.
type Deposited struct {
	Amount    int64  `json:"amount"`
	Balance   int64  `json:"balance" doc:"After the deposit."`
	Reference string `json:"reference,omitempty"`
}

// Withdrawn records money that went out, by a withdrawal or a transfer.
type Withdrawn struct {
	Amount    int64  `json:"amount"`
	Balance   int64  `json:"balance" doc:"After the withdrawal."`
	Reference string `json:"reference,omitempty"`
}

// Closed is the last event of an account.
type Closed struct{}
