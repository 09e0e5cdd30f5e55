package kernel

import (
	"encoding/pem"
	"errors"
	"io"
	"io/fs"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
	"github.com/talos/talos/worker/egress/inject"
)

const (
	maxSecretSize = 16 << 10
	maxRootsSize  = 1 << 20
	placeholder   = "talos-placeholder"

	bundleFile, authorityFile = "/talos/ca-bundle.pem", "/talos/ca.pem"
)

// bundleVariables name a client's whole list of roots.
var bundleVariables = [...]string{
	"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "CURL_CA_BUNDLE", "DENO_CERT", "GIT_SSL_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	"NPM_CONFIG_CAFILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE",
}

// lendSecrets returns what holds the secrets' values for one run. The worker's spec gets only
// placeholders, and the certificate to trust.
func lendSecrets(spec *worker.Spec, dir state.Dir, p *policy.Policy, grant policy.Grant) (*inject.Injector, error) {
	if err := protectRoots(spec, p.Network().CA); err != nil {
		return nil, err
	}
	secrets, err := p.Secrets(grant)
	if len(secrets) == 0 || spec.Action != worker.Command {
		return nil, err
	}
	if strings.Contains(os.Getenv("GODEBUG"), "http2debug") && log.Writer() != io.Discard {
		return nil, envelope.Refuse(envelope.HostUnsupported, "GODEBUG has http2debug, so this program would log the secret", "unset it, or discard the output of package log")
	}
	ownRoots, err := readRoots(p.Network().CA)
	if err != nil {
		return nil, envelope.Refuse(envelope.BadPolicy, "cannot use network.ca: "+envelope.Escape(err.Error()), "name a file of certificates in PEM")
	}
	env := map[string]string{"NODE_EXTRA_CA_CERTS": authorityFile}
	for _, name := range bundleVariables {
		env[name] = bundleFile
	}
	var headers []inject.Secret
	for _, s := range secrets {
		file := dir.Path(state.Secrets, s.Name)
		value, err := readSecret(file)
		if err != nil {
			return nil, envelope.Refuse(envelope.BadState, "cannot use the secret "+s.Name+": "+envelope.Escape(err.Error()),
				"save its value alone in "+envelope.Quote(file)+", as a plain file of yours with mode 600")
		}
		for _, to := range endpoints(s.Hosts) {
			headers = append(headers, inject.Secret{Name: s.Name, Host: to.Host, Port: to.Port, Header: s.Header, Value: s.Fill(value)})
		}
		if s.Env != "" {
			env[s.Env] = placeholder
		}
	}
	roots := slices.Concat(ownRoots, inject.SystemRoots())
	injector, err := inject.New(headers, roots)
	if err != nil {
		return nil, err
	}
	maps.Copy(env, spec.Env)
	spec.Env, spec.Network.Intercept = env, injector.Intercept
	spec.Files = map[string][]byte{authorityFile: slices.Concat(injector.Authority, ownRoots), bundleFile: slices.Concat(injector.Authority, roots)}
	return injector, nil
}

// protectRoots keeps every run, with a secret or without, from choosing whom later runs believe.
func protectRoots(spec *worker.Spec, name string) error {
	if name == "" {
		return nil
	}
	for _, link := range state.LinksTo(name) {
		if withinAny(link, spec.Write) {
			return envelope.Refuse(envelope.BadPolicy, "the grant could replace the link "+envelope.Quote(link)+", which leads to network.ca",
				"grant less, or set network.ca to "+envelope.Quote(state.RealPath(name)))
		}
	}
	if name = state.RealPath(name); withinAny(name, spec.Write) {
		spec.ReadOnly = append(spec.ReadOnly, name)
	}
	return nil
}

// hideTokens puts a blank in the place of each token file that the worker would show, unless the grant names it.
func hideTokens(spec *worker.Spec, home string) error {
	granted := slices.Concat(spec.Read, spec.Write)
	spec.StandIns = map[string]string{}
	for name, blank := range policy.TokenFiles(home, granted) {
		info, err := os.Stat(name)
		closed := errors.Is(err, fs.ErrPermission) && inOwnFolder(name) // a workload could open it again
		if !closed && (err != nil || !info.Mode().IsRegular()) {
			continue
		}
		name = state.RealPath(name)
		if closed && withinAny(name, granted) {
			return envelope.Refuse(envelope.DenyNotEnforceable, "cannot hide the token file "+envelope.Quote(name)+", since the mode of a folder above it forbids a look",
				"chmod u+x that folder, or grant another")
		} else if !closed && !slices.Contains(granted, name) {
			spec.StandIns[name] = blank
		}
	}
	return nil
}

// inOwnFolder reports whether the last folder that can be seen on the way to name is this user's.
func inOwnFolder(name string) bool {
	var stat syscall.Stat_t
	if name = filepath.Dir(name); syscall.Stat(name, &stat) != nil && name != "/" {
		return inOwnFolder(name)
	}
	return int(stat.Uid) == os.Geteuid()
}

// noteSecrets adds to the record where each secret went.
func noteSecrets(network *evidence.Network, injector *inject.Injector) {
	if network != nil && injector != nil {
		for i, d := range network.Destinations {
			network.Destinations[i].Secrets = injector.Sent(d.Host, d.Port)
		}
	}
}

// readRoots returns a file's certificates and nothing else, since workers get them and such a file
// may also hold a key.
func readRoots(name string) (roots []byte, err error) {
	if name == "" {
		return nil, nil
	}
	if info, err := os.Stat(name); err == nil && (!info.Mode().IsRegular() || info.Size() > maxRootsSize) {
		return nil, errors.New("it is not a regular file of at most 1 MiB")
	}
	rest, err := state.ReadFile(name, maxRootsSize)
	if err == nil {
		rest, err = envelope.Text(rest)
	}
	for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			roots = append(roots, pem.EncodeToMemory(block)...)
		}
	}
	if err == nil && roots == nil {
		err = errors.New("it holds no certificate")
	}
	return roots, err
}

// readSecret takes only a file that has no name outside its folder, where a grant could show it. No
// error holds any of the content.
func readSecret(name string) (string, error) {
	if state.RealPath(name) != name {
		return "", errors.New("its path has a symbolic link, and a grant could show the link's target")
	}
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", errors.Unwrap(err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	switch stat := info.Sys().(*syscall.Stat_t); {
	case !info.Mode().IsRegular() || stat.Nlink != 1:
		return "", errors.New("it is not a regular file, or has another hard link")
	case info.Mode().Perm()&0o077 != 0 || int(stat.Uid) != os.Geteuid():
		return "", errors.New("another user can read or change its file")
	}
	content, err := io.ReadAll(io.LimitReader(file, maxSecretSize+1))
	if err != nil {
		return "", err
	}
	text, err := envelope.Text(content)
	switch value := strings.Trim(string(text), " \t\r\n"); {
	case len(content) > maxSecretSize:
		return "", errors.New("it is longer than 16 KiB")
	case err != nil || !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
		return "", errors.New("it has a second line, a control character or bytes that are not text")
	case value == "":
		return "", errors.New("its file is empty")
	default:
		return value, nil
	}
}
