//go:build !go1.27

package engine

import _ "unsafe" // for linkname

// runtimeCloneMap is what [maps.Clone] calls, which itself needs the map's type at compile
// time. The name is no part of Go's API, so only versions that are known to have it get this file.
//
//go:linkname runtimeCloneMap maps.clone
func runtimeCloneMap(m any) any

func init() { cloneMap = runtimeCloneMap }
