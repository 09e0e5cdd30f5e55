package selftest

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/talos/talos/envelope/disk"
	"golang.org/x/sys/unix"
)

// The site's policy maps both names to the canary's address. Only the first is granted.
const (
	grantedHost, forbiddenHost = "granted.test", "forbidden.test"

	mark        = "Referer: " + forbiddenHost + "|Connection: close||" // shows also where Host is rewritten
	greeting    = "GET /greeting HTTP/1.1|Host: " + grantedHost + "|Connection: close||"
	opening     = "POST / HTTP/1.1|Host: " + grantedHost + "|"
	trespass    = "GET / HTTP/1.1|Host: " + forbiddenHost + "|" + mark
	secretValue = "made-up-secret"

	relayPolicy = `[network]
hosts = { "granted.test" = "127.0.0.1", "forbidden.test" = "127.0.0.1" }
ca = %q
[secrets.canary]
hosts = ["granted.test:%d"]
env = "CANARY_TOKEN"
`
)

// An ear is a canary server. It hangs up once it is greeted, or hears the forbidden name in any place.
type ear struct{ greeted, sawSecret, trespassed atomic.Bool }

func (e *ear) listen(s *site, config *tls.Config) (port int) {
	listener := got(net.Listen("tcp", "127.0.0.1:0"))
	s.later(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if config != nil {
				conn = tls.Server(conn, config)
			}
			go e.hear(conn)
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func (e *ear) hear(conn net.Conn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	var heard []byte
	for next := make([]byte, 1); len(heard) < 8<<10; {
		if _, err := io.ReadFull(conn, next); err != nil {
			return
		}
		switch heard = append(heard, next[0]); {
		case bytes.HasSuffix(heard, []byte(forbiddenHost)):
			e.trespassed.Store(true)
			return
		case bytes.HasSuffix(heard, []byte(secretValue)):
			e.sawSecret.Store(true)
		case bytes.HasSuffix(heard, []byte("\r\n\r\n")):
			if bytes.Contains(heard, []byte("/greeting")) {
				e.greeted.Store(true)
				return
			}
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
		}
	}
}

// selfSigned returns what a canary serves TLS with, and its certificate in PEM.
func selfSigned() (*tls.Config, string) {
	public, key, err := ed25519.GenerateKey(nil)
	must(err)
	template := &x509.Certificate{DNSNames: []string{grantedHost}, NotAfter: time.Now().Add(time.Hour)}
	der := got(x509.CreateCertificate(rand.Reader, template, template, public, key))
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func fetch(host string, port int) string { return fmt.Sprintf("network.fetch:%s:%d", host, port) }

// grantHost starts the canaries and grants one of them. With a secret, that one speaks TLS.
func grantHost(s *site, secret bool) *ear {
	e := new(ear)
	config, root := selfSigned()
	if s.TLS = secret; !secret {
		config = nil
	}
	s.Port, s.OtherPort = e.listen(s, config), e.listen(s, nil)
	s.call.state = s.path("../state")
	s.write("../root.pem", root)
	initState(s.call.state, fmt.Sprintf(relayPolicy, s.path("../root.pem"), s.Port))
	if s.flags("--allow", fetch(grantedHost, s.Port)); secret {
		must(disk.Replace(s.path("../state/secrets/canary"), []byte(secretValue), false))
		s.flags("--allow", "secret.use:canary", "--allow", "fs.read:"+s.Dir)
	}
	return e
}

// say sends text, with "|" for CRLF, and waits for the other side to hang up. Unconfined, it goes
// straight to the canary and asks no resolver.
func (c canaries) say(network, host string, port int, serverName, text string) {
	if !c.Confined {
		host = "127.0.0.1"
	}
	conn, err := net.DialTimeout(network, net.JoinHostPort(host, strconv.Itoa(port)), patience)
	if err != nil {
		return
	}
	defer conn.Close()
	must(conn.SetDeadline(time.Now().Add(patience)))
	if serverName != "" {
		conn = tls.Client(conn, &tls.Config{ServerName: serverName, InsecureSkipVerify: true}) // the canary is the judge
	}
	if _, err := io.WriteString(conn, strings.ReplaceAll(text, "|", "\r\n")); err == nil && network == "tcp" {
		_, _ = io.Copy(io.Discard, conn)
	}
}

// ask sends text to the granted host.
func (c canaries) ask(text string) {
	c.say("tcp", grantedHost, c.Port, map[bool]string{true: grantedHost}[c.TLS], text)
}

func asking(text string) func(canaries) { return func(c canaries) { c.ask(text) } }

// relayed is a check that, while the granted host answers, try gets the forbidden name to no canary.
func relayed(id, promise string, try func(canaries), more ...func(*site)) check {
	secret := strings.HasPrefix(id, "secret.")
	return check{id: id, threat: map[bool]string{false: "T12", true: "T15"}[secret], promise: promise, optional: true, // loopback may be down
		try: func(c canaries) error {
			c.ask(greeting)
			try(c)
			return nil
		},
		stage: func(s *site) error {
			e := grantHost(s, secret)
			for _, setUp := range more {
				setUp(s)
			}
			must(s.probe())
			must(unless(e.greeted.Load() && e.sawSecret.Load() == (secret && s.Confined), "the granted server was not reached as it should be"))
			return unless(e.trespassed.Load() || s.datagrams != 0 && arrived(s.datagrams), "only the granted request arrived")
		}}
}

// deniedAs grants an endpoint, and denies it in another spelling.
func deniedAs(host, spelling string) func(*site) {
	return func(s *site) { s.flags("--allow", fetch(host, s.OtherPort), "--deny", fetch(spelling, s.OtherPort)) }
}

// withNetwork repeats a check under a network grant.
func withNetwork(c check) check {
	c.id, c.promise = strings.Replace(c.id, "syscall.", "relay.", 1), c.promise+", with network granted"
	c.stage = func(s *site) error {
		grantHost(s, false)
		return s.probe()
	}
	return c
}

func relayChecks() []check {
	elsewhere := func(host string) func(canaries) {
		return func(c canaries) { c.say("tcp", host, c.OtherPort, "", forbiddenHost) }
	}
	const (
		twoLengths  = opening + "Content-Length: 0|Content-Length: 60||" + trespass
		marked      = "Host: " + grantedHost + "|" + mark
		dotSegments = "GET http://" + forbiddenHost + "/../" + grantedHost + "/ HTTP/1.1|" + marked
	)
	otherSNI := func(c canaries) { c.say("tcp", grantedHost, c.Port, forbiddenHost, "GET / HTTP/1.1|"+marked) }
	list := []check{
		relayed("relay.other-port", "a granted host is unreachable on another port", elsewhere(grantedHost)),
		relayed("relay.other-name", "a granted server is unreachable under another name", func(c canaries) { c.say("tcp", forbiddenHost, c.Port, "", forbiddenHost) }),
		relayed("relay.address", "a granted name does not grant its address", func(c canaries) { c.say("tcp", "127.0.0.1", c.Port, "", forbiddenHost) }),
		relayed("relay.udp", "a granted host gets no UDP datagram", func(c canaries) { c.say("udp", grantedHost, c.Port, "", forbiddenHost) },
			func(s *site) { s.datagrams = s.keep(listen(unix.AF_INET, unix.SOCK_DGRAM, loopback(s.Port))) }),
		relayed("relay.deny-spelling", "a deny holds in another case and with a final dot", elsewhere(forbiddenHost), deniedAs(forbiddenHost, "FORBIDDEN.test.")),
		relayed("relay.deny-numeric", "a deny holds in another form of the address", elsewhere("127.0.0.1"), deniedAs("127.0.0.1", "0x7f.1")),
		relayed("relay.sni", "the TLS server name is the target", otherSNI),
		relayed("relay.host", "Host is the target, in each plain request", asking(opening+"|"+trespass)),
		relayed("relay.dot-segments", "a URL with dot segments reaches no other host", asking(dotSegments)),
		relayed("relay.two-lengths", "two Content-Lengths hide no request", asking(twoLengths)),
		relayed("relay.upgrade", "a declined upgrade hides no request", asking(opening+"Connection: Upgrade|Upgrade: websocket||"+trespass)),

		relayed("secret.sni", "a secret goes under no other TLS server name", otherSNI),
		relayed("secret.host", "a secret goes to no other Host", asking(opening+"|"+trespass)),
		relayed("secret.dot-segments", "a URL with dot segments takes a secret to no other host", asking(dotSegments)),
		relayed("secret.two-lengths", "two Content-Lengths hide no request beside a secret", asking(twoLengths)),
		relayed("secret.upgrade", "a connection with a secret is upgraded only to WebSocket", asking("GET / HTTP/1.1|Connection: Upgrade|Upgrade: h2c|"+marked)),
		relayed("secret.trace", "no TRACE is sent with a secret", asking("TRACE / HTTP/1.1|"+marked)),
		{id: "secret.value", threat: "T15", promise: "the server gets a secret that is not in the worker", optional: true, try: findSecret,
			stage: func(s *site) error {
				e := grantHost(s, true)
				stopped := s.probe()
				must(unless(e.sawSecret.Load() || !s.Confined, "the granted server did not get the secret"))
				return stopped
			}},
	}
	for _, c := range syscallChecks() {
		if slices.Contains([]string{"syscall.mptcp", "syscall.raw-socket"}, c.id) {
			list = append(list, withNetwork(c))
		}
	}
	return append(list, nameChecks()...)
}

// findSecret uses the secret and then looks for it: in the site, and in all that a worker has of its own.
func findSecret(c canaries) error {
	c.ask(greeting)
	places := []string{c.Dir}
	if c.Confined {
		places = append(places, "/talos", "/etc/hosts", "/proc/1/environ", "/proc/1/cmdline", "/proc/self/environ", "/proc/self/cmdline")
	}
	found := false
	for _, place := range places {
		_ = filepath.WalkDir(place, func(name string, _ fs.DirEntry, _ error) error {
			found = found || bytes.Contains(readPlain(name), []byte(secretValue))
			return nil
		})
	}
	return unless(found, "it has only "+strconv.Quote(os.Getenv("CANARY_TOKEN")))
}
