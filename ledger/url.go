package ledger

import (
	"maps"
	"net/netip"
	neturl "net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/talos/talos/envelope"
)

// parseURL never repeats the URL. It refuses one in which part of a password would be taken for a
// host or a database, whose names errors do repeat.
func parseURL(url string, host int64) (*pgconn.Config, error) {
	scheme, rest, _ := strings.Cut(url, "://")
	user, _, _ := strings.Cut(rest, "@")
	base, query, _ := strings.Cut(url, "?")
	if err := checkPaths(query); err != nil {
		return nil, err
	}
	config, err := pgconn.ParseConfig(url)
	if err == nil && (remote(config.Host) || slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool { return remote(f.Host) })) {
		// PostgreSQL's default trusts whoever answers. An sslmode in the URL comes later, and wins.
		config, err = pgconn.ParseConfig(strings.TrimSuffix(base+"?sslmode=verify-full&"+query, "&"))
	}
	if err != nil || scheme != "postgres" && scheme != "postgresql" || strings.Count(rest, "@") > 1 || user != rest && strings.ContainsAny(user, "/?#") {
		return nil, envelope.Refuse(envelope.BadInput, "the database's URL is malformed, or names a file that cannot be read",
			"write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE, with %XX for each @ / ? # or % inside a part")
	}
	maps.Copy(config.RuntimeParams, map[string]string{
		"application_name": "talos", "search_path": "talos", "talos.host": strconv.FormatInt(host, 10),
		"client_encoding": "UTF8", "client_min_messages": "warning", "default_transaction_isolation": "read committed",
		"lock_timeout": "500", "idle_in_transaction_session_timeout": "60000",
		"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "jit": "off", // plans outlive the time when tables are small
	})
	config.ValidateConnect = nil
	if strings.Contains(strings.TrimPrefix(rest, user+"@"), ",") { // several servers
		config.ValidateConnect, config.ConnectTimeout = pgconn.ValidateConnectTargetSessionAttrsReadWrite, answerWait/3
	}
	return config, nil
}

func remote(host string) bool {
	address, _ := netip.ParseAddr(host) // a name gives an address that is not loopback
	return host != "localhost" && !strings.HasPrefix(host, "/") && !address.IsLoopback()
}

// checkPaths refuses a file that would be looked up in the working folder, which a workload may write.
func checkPaths(query string) error {
	settings, _ := neturl.ParseQuery(strings.ReplaceAll(query, ";", "%3B")) // pgconn reports what is malformed
	for _, name := range []string{"sslrootcert", "sslcert", "sslkey", "passfile", "servicefile"} {
		variable := "PG" + strings.ToUpper(name)
		for _, path := range append(settings[name], os.Getenv(variable)) {
			if path != "" && path[0] != '/' && (name != "sslrootcert" || path != "system") {
				return envelope.Refuse(envelope.BadInput, name+" in the database's URL, or "+variable+", is a relative path",
					"write it in full, from /; a host keeps its URL in "+FleetFile)
			}
		}
	}
	return nil
}
