package handlers

// Claim takes a key, such as an e-mail address, for the addressed aggregate, if and
// when the decision commits. Within a scope, only one aggregate can hold a key. If
// another does, the error has the code rejected. Claiming a key again is harmless.
//
// Keys compare as bytes, so fold their case and spaces first. Settle stores the scope
// as it is, and the key only as a SHA-256 digest. That cannot be read, but whoever
// can read the database can test a guess against it.
func (c *Context) Claim(scope, key string) error { return c.run.Claim(scope, key) }

// Release frees a key that the addressed aggregate holds, if and when the decision
// commits. It does nothing to any other key. Of the calls of Release and
// [Context.Claim] for one key, the last counts.
func (c *Context) Release(scope, key string) { c.run.Release(scope, key) }
