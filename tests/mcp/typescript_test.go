// Package mcp drives `talos mcp` with the official clients.
package mcp

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

const clientVariable = "TALOS_TEST_MCP_CLIENT"

// TestMain installs the client for both users, since the ordinary one cannot run npm.
func TestMain(m *testing.M) {
	if _, err := exec.LookPath("npm"); err == nil && os.Getenv(clientVariable) == "" {
		folder, err := installClient()
		if err != nil {
			log.Fatal(err)
		}
		_ = os.Setenv(clientVariable, folder)
	}
	rig.Main(m)
}

// installClient keeps one installation for each lock file and user, where any user can read it.
func installClient() (string, error) {
	lock, err := os.ReadFile("testdata/package-lock.json")
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if os.Geteuid() == 0 {
		cache, err = "/var/cache", nil
	}
	folder := filepath.Join(cache, "talos-tools", "mcp-client-"+envelope.Sum(lock).Hex()[:16])
	if _, absent := os.Stat(folder); err != nil || absent == nil {
		return folder, err
	}
	staged := fmt.Sprint(folder, ".", os.Getpid())
	defer os.RemoveAll(staged)
	if err := os.CopyFS(staged, os.DirFS("testdata")); err != nil {
		return "", err
	}
	npm := exec.Command("npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund")
	npm.Dir = staged
	if out, err := npm.CombinedOutput(); err != nil {
		return "", fmt.Errorf("npm ci: %w: %s", err, out)
	}
	if err := os.Rename(staged, folder); !errors.Is(err, fs.ErrExist) {
		return folder, err
	}
	return folder, nil
}

func TestTypeScriptClientDrivesEveryToolAndEachCallHasABundle(t *testing.T) {
	installed := os.Getenv(clientVariable)
	if installed == "" {
		t.Skip("NOT_RUN: npm is not installed")
	}
	h := rig.NewHost(t)
	rig.Write(t, h.Dir+"/canary", "canary")
	script := rig.Write(t, h.Dir+"/client.mjs", rig.Read(t, "testdata/client.mjs"))
	node := exec.Command("node", script, installed, rig.Binary)
	node.Dir, node.Env = h.Work, h.Command().Env
	out := rig.Wait(t, node)
	if out.Status != 0 {
		t.Fatalf("%+v", out)
	}
	const calls = 8
	if named, found := strings.Fields(out.Stdout), verifiedBundles(t, h); len(named) != calls || len(found) != calls {
		t.Fatalf("%d calls named %q and left %d bundles", calls, named, len(found))
	}
	h.Must(append([]string{"verify-bundle"}, strings.Fields(out.Stdout)...)...)
}
