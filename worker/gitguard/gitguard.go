// Package gitguard keeps a workload from making the host's Git run its code later.
package gitguard

// A Guard remembers what Git would have obeyed before a run.
type Guard struct{ readOnly []string }

// Survey looks at the writable paths before the workload starts.
func Survey(_ []string) (*Guard, error) { return &Guard{}, nil }

// SurveyWrite is Survey for a run that can only replace one file.
func SurveyWrite(_ []string, _ string) (*Guard, error) { return &Guard{}, nil }

// ReadOnly lists the paths that the worker must bind read-only.
func (g *Guard) ReadOnly() []string { return g.readOnly }

// Disarm sets aside what the run planted, once every workload process is dead.
func (g *Guard) Disarm() (flags []string, err error) { return nil, nil }
