// Package interop checks what talos writes with tools that others wrote, and the reverse.
package interop

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/tests/rig"
)

// issuerVariable carries the example to the ordinary user, who may not be able to read the checkout.
const issuerVariable = "TALOS_TEST_ISSUER"

func TestMain(m *testing.M) {
	if source, err := os.ReadFile("../../docs/examples/issuer.mjs"); err == nil {
		_ = os.Setenv(issuerVariable, string(source))
	}
	rig.Main(m)
}

// A desk runs shell lines beside a host, with $talos for the binary.
type desk struct{ *rig.Host }

func newDesk(t *testing.T, tools ...string) desk {
	for _, tool := range tools {
		if _, err := exec.LookPath(tool); err != nil {
			t.Skip("NOT_RUN: ", err)
		}
	}
	return desk{rig.NewHost(t)}
}

func (d desk) shell(script string) *exec.Cmd {
	command := exec.Command("sh", "-ec", script)
	command.Dir, command.Env = d.Work, append([]string{"talos=" + rig.Binary}, d.Command().Env...)
	return command
}

// offline runs a tool that would otherwise look for updates or trust roots.
func (d desk) offline(script string) *exec.Cmd {
	command := d.shell(script)
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
	}
	return command
}

func (d desk) accepts(command *exec.Cmd) string {
	d.T.Helper()
	out := rig.Wait(d.T, command)
	if out.Status != 0 {
		d.T.Fatalf("%s: %+v", command, out)
	}
	return out.Stdout
}

func (d desk) refuses(command *exec.Cmd) {
	d.T.Helper()
	if out := rig.Wait(d.T, command); out.Status == 0 {
		d.T.Fatalf("%s: %+v", command, out)
	}
}

const makeBundle = `"$talos" run --evidence bundle.json -- echo hello > stdout; "$talos" trust export --pem > evidence.pem`

func TestOpenSSLAcceptsABundle(t *testing.T) {
	d := newDesk(t, "openssl", "jq")
	d.accepts(d.shell(makeBundle + `
		jq -r .payload bundle.json | base64 -d > payload
		jq -r '.signatures[0].sig' bundle.json | base64 -d > signature
		{ printf 'DSSEv1 28 application/vnd.in-toto+json %d ' $(wc -c < payload); cat payload; } > signed`))
	const verify = `openssl pkeyutl -verify -pubin -inkey evidence.pem -rawin -in signed -sigfile signature`
	d.accepts(d.shell(verify))
	d.refuses(d.shell(`sed -i s/hello/hullo/ signed; ` + verify))
}

func TestCosignAcceptsABundleForItsOutputAlsoAfterARotation(t *testing.T) {
	d := newDesk(t, "cosign")
	d.accepts(d.shell(makeBundle + `; echo other > other; "$talos" rotate --role evidence; "$talos" trust export --pem > new.pem`))
	const verify = `cosign verify-blob-attestation --signature bundle.json --type urn:talos:execution:v1 --insecure-ignore-tlog --key `
	d.accepts(d.offline(verify + `evidence.pem stdout`))
	d.accepts(d.offline(verify + `"$TALOS_STATE"/keys/retired/*.pem stdout`))
	d.refuses(d.offline(verify + `evidence.pem other`))
	d.refuses(d.offline(verify + `new.pem stdout`))
}

func TestApprovalsPassBetweenTalosAndSSHKeygen(t *testing.T) {
	for _, kind := range []string{"ed25519", "ecdsa", "rsa -b 2048"} {
		t.Run(kind, func(t *testing.T) {
			d := newDesk(t, "ssh-keygen")
			d.accepts(d.shell(`ssh-keygen -q -N '' -f key -t ` + kind + `
				"$talos" trust add --role approver --name approver key.pub
				echo "approver $(cat key.pub)" > allowed
				for n in 1 2; do "$talos" authorize --approvals 1 --approval-text text$n -o envelope$n -- echo ran; done
				"$talos" approve --yes --envelope envelope1 --key key -o text1.sig -- echo ran
				ssh-keygen -Y sign -n talos-approval -f key text2`))
			const verify = `ssh-keygen -Y verify -f allowed -I approver -n talos-approval -s text1.sig < `
			d.accepts(d.shell(verify + "text1"))
			d.refuses(d.shell(verify + "text2"))
			if _, result := d.Result("exec", "--envelope", "envelope1", "--approval", "text2.sig", "--", "echo", "ran"); result.Reason != envelope.BadApproval {
				t.Fatalf("the approval of another envelope: %+v", result)
			}
			if out := d.Must("exec", "--envelope", "envelope2", "--approval", "text2.sig", "--", "echo", "ran"); out != "ran\n" {
				t.Fatal(out)
			}
			d.Must("verify-bundle", d.State+"/evidence")
		})
	}
}

func TestEnvelopeOfTheNodeIssuerRunsOnce(t *testing.T) {
	d := newDesk(t, "node", "openssl")
	rig.Write(t, d.Work+"/issuer.mjs", os.Getenv(issuerVariable))
	rig.Write(t, d.Work+"/data", "granted\n")
	// The names of the variables sort differently by UTF-8 byte and by UTF-16 code unit.
	rig.Write(t, d.Work+"/request.json", `{"argv": ["sh", "-c", "cat data; echo $STAGE $1", "TOKEN=x", "grüße", "--password", "p", "\u2028\u0001\u007f\"<"],
		"cwd": "`+d.Work+`", "env": {"STAGE": "prod", "\uff5e": "", "\ud83d\ude00": "", "10": "", "9": ""}}`)
	d.EditPolicy("", "[issuers.gateway]\ntenants = [\"*\"]\nceiling = [\"fs.read:"+d.Work+"\"]")
	d.accepts(d.shell(`openssl genpkey -algorithm ed25519 -out issuer.pem
		openssl pkey -in issuer.pem -pubout -out issuer.pub
		"$talos" trust add --role issuer --name gateway issuer.pub
		"$talos" policy export > export.json
		node issuer.mjs gateway issuer.pem export.json request.json "fs.read:$PWD" > envelope.json`))
	arguments := []string{"--envelope", "envelope.json", "--request", "request.json"}
	if out, result := d.Result("exec", arguments...); out.Stdout != "granted\nprod grüße\n" {
		t.Fatalf("%+v %+v", out, result)
	}
	if _, result := d.Result("exec", arguments...); result.Reason != envelope.Replayed {
		t.Fatalf("%+v", result)
	}
	if said := d.Must("verify-bundle", d.State+"/evidence"); !strings.Contains(said, `Issuer "gateway"`) {
		t.Fatal(said)
	}
}
