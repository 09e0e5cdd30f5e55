// Package policy says who may grant what.
package policy

const anyone = "*"

type document struct{}

// Export is what an issuer on another host needs.
type Export struct{}
