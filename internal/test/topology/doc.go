// Package topology tests Settle on NATS as it is hosted: behind a leaf node, in an account with limits, and on a cluster that is electing.
package topology
