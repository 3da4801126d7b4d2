// Package faults runs the application in ./app and the relay against real
// servers, breaks things while they work, and has package check judge what is left.
//
// A run has three consumers, two relays, PostgreSQL and a cluster of three NATS
// servers, each a process of its own on loopback. The programs run with their
// default settings, and reach the servers through proxies. A seed fixes the
// commands and the faults; how they interleave is up to the machine.
//
// The harness is this package's tests, which docs/testing.md describes.
package faults
