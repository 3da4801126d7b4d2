// Package simulation tests the consumer's scheduler, policy and gap detection on
// a fake clock. Models of NATS, PostgreSQL and the batch pipeline surround the
// real code, a seed chooses the workload and the faults, and the guarantees and
// budgets are checked after every step. To see one run:
//
//	go test ./internal/test/simulation -run 'TestSimulation$' -seed=17 -v
package simulation
