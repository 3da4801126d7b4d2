package consumer

// growStack gives a new goroutine the stack that it is about to need. The runtime would double it
// several times in mid-call, adjusting every frame, which is a tenth of what a lone command costs here.
//
//go:noinline
func growStack() {
	var frame [16 << 10]byte
	keep(frame[:])
}

//go:noinline
func keep([]byte) {}
