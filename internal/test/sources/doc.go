// Package sources tests sources from end to end: another team's stream, the relay, the consumer and an operator.
package sources
