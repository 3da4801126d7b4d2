// Package browsertest drives the console of a real `consumer dev` in headless
// Chromium. Run it with .ci/browser.
//
// It is a module of its own, so that Settle's users never download chromedp,
// and its tests need the build tag browser, so that no other test run needs Chromium.
package browsertest
