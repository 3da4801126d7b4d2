// Package rollout tests releases: each script in testdata takes the program in
// testdata/bank through one kind of change, out and back.
package rollout
