package ledger

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/talos/talos/envelope"
)

// It only parses, and connects to nothing.
func TestRemoteDatabaseMustShowItsCertificateUnlessTheURLSaysOtherwise(t *testing.T) {
	t.Setenv("PGSSLMODE", "prefer")
	for rest, want := range map[string]bool{
		"u:p@db.example/x": true, "db.example": true, "192.0.2.1/x?connect_timeout=3": true, "localhost,db.example/x": true,
		"localhost/x?host=db.example": true, "db.example/x?": true, "u:sslmode=disable@db.example/x": true,
		"db.example/x?sslmode=disable": false, "db.example/x?sslmode=require": false,
		"localhost/x": false, "127.0.0.1,[::1]/x": false, "/x?host=/run/postgresql": false,
	} {
		config := must(parseURL("postgres://"+rest, 1))
		for _, way := range append(config.Fallbacks, &pgconn.FallbackConfig{Host: config.Host, TLSConfig: config.TLSConfig}) {
			if got := way.TLSConfig != nil && !way.TLSConfig.InsecureSkipVerify && way.TLSConfig.ServerName == way.Host; got != want {
				t.Errorf("%s: the certificate of %s is checked: %v", rest, way.Host, got)
			}
		}
	}
}

// The working folder may be a project that a workload can write.
func TestFileOfTheDatabaseThatWouldFollowTheWorkingFolderIsRefused(t *testing.T) {
	for _, query := range []string{"sslrootcert=ca.pem", "sslcert=c&sslkey=k", "passfile=./pgpass", "passfile=/a&passfile=~/b", "pass%66ile=p", "servicefile=s"} {
		_, err := parseURL("postgres://db.example/x?"+query, 1)
		wantText(t, err, envelope.BadInput, "relative")
	}
	must(parseURL("postgres://db.example/x?sslrootcert=system&passfile=%2Fabsent", 1))
	t.Setenv("PGPASSFILE", "pgpass")
	_, err := parseURL("postgres://db.example/x", 1)
	wantText(t, err, envelope.BadInput, "PGPASSFILE")
}

// A pooler may lend a connection that another host opened. Taking that host's rows for damaged ones
// of its own, a recovery would move them aside.
func testSessionOfAnotherHostIsRefused(t *testing.T) {
	a, b := twoHosts(t)
	f := must(openFleet(a.dir, FleetFile))
	defer f.close()
	f.config = b.fleet.Load().config
	wantText(t, f.read(func(*tx) error { return nil }), envelope.LedgerUnavailable, "pooler")
}

func testFailureToConnectSaysWhatToMend(t *testing.T) {
	good := strings.TrimSuffix(urlAt(server.port, "postgres"), "?sslmode=disable")
	for url, next := range map[string]string{
		strings.Replace(good, "//postgres", "//nobody", 1): "the user, the password", good + "x": "the user, the password",
		good + "?sslmode=verify-full": "sslrootcert",
	} {
		err := CreateFleet(t.TempDir(), url, "x")
		if wantText(t, err, envelope.LedgerUnavailable, next); strings.Contains(err.Error(), "TLS") != (next == "sslrootcert") {
			t.Errorf("TLS is blamed wrongly: %v", err)
		}
	}
}

func testScanOutlivesAStaleConnection(t *testing.T) {
	l := open(t, newDir(t))
	sql(urlOf(l.dir), "SELECT count(pg_terminate_backend(pid, 30000)) FROM pg_stat_activity WHERE application_name = 'talos' AND datname = current_database()")
	if err := l.fleet.Load().scan(func(*tx) error { return nil }); err != nil {
		t.Fatal(err)
	}
}
