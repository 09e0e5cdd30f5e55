package envelope

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/pem"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hiddeco/sshsig"
	"golang.org/x/crypto/ssh"
)

func approver() ssh.Signer { return must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(seed(2)))) }

func approvalText() []byte { return ApprovalText(opened(payload()), must(deploy.Public(nonce))) }

// A hardwareKey signs in software as a FIDO token does, with the flags that it is given.
type hardwareKey struct {
	ed25519.PrivateKey
	flags byte
}

func hardwarePublicKey(key ed25519.PublicKey) ssh.PublicKey {
	return must(ssh.ParsePublicKey(ssh.Marshal(struct{ Type, Key, Application string }{ssh.KeyAlgoSKED25519, string(key), "ssh:"})))
}

func (k hardwareKey) PublicKey() ssh.PublicKey {
	return hardwarePublicKey(k.Public().(ed25519.PublicKey))
}

func (k hardwareKey) Sign(_ io.Reader, data []byte) (*ssh.Signature, error) {
	application, message, state := sha256.Sum256([]byte("ssh:")), sha256.Sum256(data), []byte{k.flags, 0, 0, 0, 7}
	return &ssh.Signature{Format: ssh.KeyAlgoSKED25519, Blob: ed25519.Sign(k.PrivateKey, slices.Concat(application[:], state, message[:])), Rest: state}, nil
}

type approvalVector struct {
	Name    string `json:"name"`
	Refusal Reason `json:"refusal"` // empty: it signs the text
	File    string `json:"file"`
}

func approvalVectors() []approvalVector {
	text, token := approvalText(), ed25519.NewKeyFromSeed(seed(6))
	with := func(hash sshsig.HashAlgorithm, namespace string) string {
		return string(sshsig.Armor(must(sshsig.Sign(bytes.NewReader(text), approver(), hash, namespace))))
	}
	return []approvalVector{
		{"valid", "", string(must(SignApproval(approver(), text)))},
		{"SHA-256", "", with(sshsig.HashSHA256, ApprovalNamespace)},
		{"hardware key, touched", "", string(must(SignApproval(hardwareKey{token, 1}, text)))},
		{"hardware key, not touched", BadApproval, string(must(SignApproval(hardwareKey{token, 0}, text)))},
		{"another namespace", BadApproval, with(sshsig.HashSHA512, "git")},
		{"another text", BadApproval, string(must(SignApproval(approver(), replace(text, "deploy", "delete"))))},
	}
}

func TestEachBadApprovalIsRefused(t *testing.T) {
	valid := approvalVectors()[0].File
	for _, v := range append(approvalVectors(),
		approvalVector{"empty", BadApproval, ""},
		approvalVector{"cut short", BadApproval, valid[:len(valid)/2]},
		approvalVector{"too large", BadApproval, valid + strings.Repeat("\n", MaxApprovalSize)},
	) {
		_, err := OpenApproval([]byte(v.File), approvalText())
		if reasonOf(err) != v.Refusal || strings.HasSuffix(v.Name, "not touched") && !strings.Contains(err.Error(), "not touched") {
			t.Errorf("%s: %v", v.Name, err)
		}
	}
}

// sha1Signer answers every request with the oldest RSA algorithm.
type sha1Signer struct{ ssh.AlgorithmSigner }

func (s sha1Signer) SignWithAlgorithm(random io.Reader, data []byte, _ string) (*ssh.Signature, error) {
	return s.AlgorithmSigner.SignWithAlgorithm(random, data, ssh.KeyAlgoRSA)
}

func TestRSAWithSHA1IsRefused(t *testing.T) {
	signer := sha1Signer{must(ssh.NewSignerFromKey(must(rsa.GenerateKey(rand.Reader, 2048)))).(ssh.AlgorithmSigner)}
	if _, err := OpenApproval(must(SignApproval(signer, nil)), nil); reasonOf(err) != BadApproval {
		t.Errorf("got %v", err)
	}
}

func TestApprovalHasOneSpellingHoweverItWasSaved(t *testing.T) {
	for _, v := range approvalVectors()[:3] {
		for _, file := range resaved([]byte(v.File)) {
			if got := must(OpenApproval(file, approvalText())).Armored; got != v.File {
				t.Errorf("%s became %s", v.File, got)
			}
		}
	}
}

func TestApprovalBindsWhatItsTextDoesNotShow(t *testing.T) {
	p := payload()
	p.Audience = nonce
	if bytes.Equal(ApprovalText(opened(p), must(deploy.Public(nonce))), approvalText()) {
		t.Error("one approval serves two envelopes")
	}
}

func TestAnArgumentCannotForgeALineOfTheText(t *testing.T) {
	lines := func(argument string) int {
		return bytes.Count(ApprovalText(opened(payload()), must(Request{Argv: []string{argument}}.Public(nonce))), []byte("\n"))
	}
	if lines("a\"\nallow:      \"b") != lines("a") {
		t.Error("an argument adds a line")
	}
}

func TestOpenSSHAndTalosAcceptEachOthersApprovals(t *testing.T) {
	if _, err := exec.LookPath("ssh-keygen"); err != nil {
		t.Skip("ssh-keygen is not installed")
	}
	text := approvalText()
	keygen := func(t *testing.T, arguments ...string) []byte {
		command := exec.Command("ssh-keygen", arguments...)
		var stderr bytes.Buffer
		command.Env, command.Stdin, command.Stderr = []string{}, bytes.NewReader(text), &stderr // no agent
		out, err := command.Output()
		if err != nil {
			t.Fatalf("ssh-keygen %s: %v: %s", arguments, err, &stderr)
		}
		return out
	}
	verify := func(t *testing.T, signer ssh.Signer) {
		signers, signature := filepath.Join(t.TempDir(), "signers"), filepath.Join(t.TempDir(), "signature")
		write(t, signers, append([]byte("alice "), ssh.MarshalAuthorizedKey(signer.PublicKey())...))
		write(t, signature, []byte(must(OpenApproval(must(SignApproval(signer, text)), text)).Armored))
		keygen(t, "-Y", "verify", "-f", signers, "-I", "alice", "-n", ApprovalNamespace, "-s", signature)
	}
	for kind, bits := range map[string]string{"ed25519": "256", "ecdsa": "384", "rsa": "2048"} {
		t.Run(kind, func(t *testing.T) {
			key := filepath.Join(t.TempDir(), "key")
			keygen(t, "-q", "-t", kind, "-b", bits, "-N", "", "-f", key)
			approval, err := OpenApproval(keygen(t, "-Y", "sign", "-f", key, "-n", ApprovalNamespace), text)
			if id := must(ParsePublicKey(must(os.ReadFile(key + ".pub")))).ID(); err != nil || approval.Key.ID() != id || !bytes.Contains(keygen(t, "-lf", key), []byte(id)) {
				t.Errorf("got key %s, want %s: %v", approval.Key.ID(), id, err)
			}
			verify(t, must(ssh.ParsePrivateKey(must(os.ReadFile(key)))))
		})
	}
	t.Run("hardware", func(t *testing.T) { verify(t, hardwareKey{ed25519.NewKeyFromSeed(seed(6)), 1}) })
}

// FuzzApproval tries its input as a file, and inside the armour.
func FuzzApproval(f *testing.F) {
	var signers []string
	text := approvalText()
	for _, v := range approvalVectors() {
		signature := must(sshsig.Unarmor([]byte(v.File)))
		signers = append(signers, ssh.FingerprintSHA256(signature.PublicKey))
		f.Add([]byte(v.File))
		f.Add(signature.Marshal())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, file := range [][]byte{data, pem.EncodeToMemory(&pem.Block{Type: sshsig.PEMType, Bytes: data})} {
			approval, err := OpenApproval(file, text)
			if err != nil {
				if ReasonOf(err) != BadApproval || Escape(err.Error()) != err.Error() {
					t.Errorf("not a refusal in one line: %q", err)
				}
				continue
			}
			if !slices.Contains(signers, approval.Key.ID()) || must(OpenApproval([]byte(approval.Armored), text)).Armored != approval.Armored {
				t.Errorf("accepted %q", file)
			}
		}
	})
}
