package kernel_test

import (
	"testing"

	"github.com/talos/talos/tests/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
