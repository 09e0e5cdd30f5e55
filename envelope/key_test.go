package envelope

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"
)

func TestKeysSurviveEveryFileForm(t *testing.T) {
	key := must(GenerateKey())
	for _, file := range slices.Concat(resaved(append(must(key.Public().MarshalText()), " a comment\n"...)), resaved(must(key.Public().PEM()))) {
		if must(ParsePublicKey(file)).ID() != key.Public().ID() {
			t.Errorf("%q is another key", file)
		}
	}
	pkcs8 := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(ed25519.PrivateKey(key.key)))})
	for _, file := range slices.Concat(resaved(must(key.Marshal())), resaved(pkcs8)) {
		if !ed25519.Verify(key.Public().Ed25519(), []byte("x"), must(ParsePrivateKey(file)).Sign([]byte("x"))) {
			t.Error("the standard library refuses the key's signature")
		}
	}
}

func TestKeysThatProveLittleAreRefused(t *testing.T) {
	line := must(issuerKey.Public().MarshalText())
	signer := approver()
	certificate := &ssh.Certificate{Key: signer.PublicKey(), CertType: ssh.UserCert, ValidPrincipals: []string{"alice"}}
	if err := certificate.SignCert(rand.Reader, signer); err != nil {
		t.Fatal(err)
	}
	files := [][]byte{
		nil, []byte("x"), must(issuerKey.Marshal()), slices.Concat(line, []byte("\n"), line), bytes.Repeat(must(issuerKey.Public().PEM()), 2),
		ssh.MarshalAuthorizedKey(certificate), ssh.MarshalAuthorizedKey(must(ssh.NewPublicKey(&must(rsa.GenerateKey(rand.Reader, 1024)).PublicKey))),
	}
	zeros, ones := strings.Repeat("00", 30), strings.Repeat("ff", 30)
	for _, point := range []string{
		"01" + zeros + "00", "ec" + ones + "7f", "00" + zeros + "00", "00" + zeros + "80", // orders 1, 2 and 4
		"26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05", // order 8
		"01" + zeros + "80", "ee" + ones + "7f", "ed" + ones + "7f", // the same, spelled otherwise
		"02" + zeros + "00", // not on the curve
	} {
		key := ed25519.PublicKey(must(hex.DecodeString(point)))
		files = append(files, ssh.MarshalAuthorizedKey(must(ssh.NewPublicKey(key))), ssh.MarshalAuthorizedKey(hardwarePublicKey(key)))
	}
	for _, file := range files {
		if _, err := ParsePublicKey(file); err == nil {
			t.Errorf("%s is accepted", file)
		}
	}
}

func TestOnlyAPlainEd25519KeyVerifies(t *testing.T) {
	hardware := must(NewPublicKey(hardwarePublicKey(issuerKey.Public().Ed25519())))
	for _, key := range []PublicKey{{}, hardware} {
		if _, err := key.PEM(); err == nil || key.Verify(nil, issuerKey.Sign(nil)) {
			t.Errorf("key %q stands in for a plain one", key.ID())
		}
	}
	locked := pem.EncodeToMemory(must(ssh.MarshalPrivateKeyWithPassphrase(ed25519.NewKeyFromSeed(seed(1)), "", []byte("x"))))
	if _, err := ParsePrivateKey(locked); err == nil || strings.Contains(err.Error(), "\n") {
		t.Errorf("a key with a passphrase gives %v", err)
	}
}
