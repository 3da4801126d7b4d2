// Package deploy has the Helm chart, the alert rules, the dashboard and the least
// permissions. Most of its tests need programs that .ci/deploy installs, so they are
// behind the build tag "deploy".
package deploy
