//go:build linux && cgo

package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/envelope/progress"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/urfave/cli/v2"
)

// readURL takes "-" for standard input, which keeps a password out of the list of processes.
func readURL(given string) (string, error) {
	if given != "-" {
		return given, nil
	}
	line, err := readInput("URL", given, state.MaxKeySize)
	if url := strings.TrimSpace(string(line)); url != "" || err != nil {
		return url, err
	}
	return "", envelope.Refuse(envelope.BadInput, "standard input holds no URL", "give one such as postgres://talos@db.example/talos")
}

func readFleet(c *cli.Context) (fleet state.Fleet, err error) {
	if c.IsSet("join") {
		if !c.IsSet("ledger") || c.String("ledger") == "-" && c.String("join") == "-" {
			return fleet, usage(c, "--join needs %s, and only one of them can be standard input", "--ledger URL")
		}
		export, err := readExport(c.String("join"))
		if fleet.Join = &export; err != nil {
			return fleet, err
		}
	}
	fleet.URL, err = readURL(c.String("ledger"))
	return fleet, err
}

// fleetHosts lists the fleet, after telling it what this host's files hold now.
func fleetHosts(dir state.Dir) ([]state.Host, error) {
	log, err := ledger.Open(string(dir))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	return dir.Hosts(log)
}

// announce lets `talos doctor` on other hosts see a change here at once. If it cannot, the next run does.
func announce(dir state.Dir) {
	if ledger.InFleet(string(dir)) {
		_, _ = fleetHosts(dir)
	}
}

func welcome(dir state.Dir, own policy.Export, join *policy.Export) error {
	hosts, err := fleetHosts(dir)
	if err != nil {
		return err
	}
	fmt.Printf("Created %s as %s, one of %d host(s) in its fleet\n", envelope.Escape(string(dir)), hostNames(hosts, func(h state.Host) bool { return h.Self }), len(hosts))
	if join == nil {
		fmt.Printf("Its policy is %s. To add a host, run `talos policy export > fleet.json` here, and there `talos init --ledger URL --join fleet.json`.\n", state.PolicyFile)
		return nil
	}
	fmt.Printf("Its %s is the export's: version %d, %s\n", state.PolicyFile, own.PolicyVersion, own.PolicyDigest)
	printTrusted(join.Trust.Keys)
	fmt.Printf("`talos run` and `talos mcp` sign with this host's own issuer key. The hosts that joined earlier do not trust it, and it may grant what [issuers.%s] lists.\n", state.LocalName)
	if own.Home != join.Home {
		fmt.Printf("~ is %s here and %s there. Each host guards its own, so write such paths out in envelopes for the whole fleet.\n", envelope.Quote(own.Home), envelope.Quote(join.Home))
	}
	return nil
}

func printTrusted(roots []policy.Root) {
	for _, root := range roots {
		fmt.Printf("Trusted %s as %s %s\n", root.Key.ID(), root.Role, envelope.Quote(root.Name))
	}
}

// hostNames lists the hosts that match, as many as a reader can take in.
func hostNames(hosts []state.Host, matches func(state.Host) bool) string {
	const most = 10
	var names []string
	for _, host := range hosts {
		if matches(host) {
			names = append(names, envelope.Quote(host.Name))
		}
	}
	if len(names) > most {
		names = append(names[:most], fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(names, ", ")
}

func importPolicy(c *cli.Context, dir state.Dir) error {
	if c.NArg() != 1 {
		return usage(c, "give one %s", c.Command.ArgsUsage)
	}
	export, err := readExport(c.Args().First())
	if _, stateErr := dir.Trust(); err != nil || stateErr != nil {
		return cmp.Or(err, stateErr)
	}
	old, oldErr := dir.Policy()
	added, err := dir.Import(export)
	if printTrusted(added); err != nil {
		return err
	}
	fmt.Printf("The policy is version %d, %s\n", export.PolicyVersion, export.PolicyDigest)
	if oldErr != nil || old.Digest() != export.PolicyDigest {
		fmt.Printf("The one before is in %s\n", envelope.Escape(dir.Path(state.PolicyBeforeImport)))
	}
	announce(dir)
	return nil
}

// warnUncovered names the hosts whose bundles a trust file would not verify. Their keys have to come
// from the hosts themselves: the database's word is no reason to trust one.
func warnUncovered(dir state.Dir, trust policy.Trust) {
	if !ledger.InFleet(string(dir)) {
		return
	}
	hosts, err := fleetHosts(dir)
	lacking := hostNames(hosts, func(host state.Host) bool {
		_, evidence := trust.Find(policy.RoleEvidence, host.EvidenceKey)
		_, issuer := trust.Find(policy.RoleIssuer, host.IssuerKey)
		return !evidence || !issuer && host.IssuerKey != ""
	})
	if err != nil {
		complain(fmt.Errorf("cannot tell whether this covers the fleet: %w", err))
	} else if lacking != "" {
		fmt.Fprintf(os.Stderr, "talos: this lacks a key of %s; run `talos trust export` there, and name the files here\n", lacking)
	}
}

func migrate(c *cli.Context, dir state.Dir) error {
	if c.NArg() != 1 {
		return usage(c, "give one %s", c.Command.ArgsUsage)
	}
	url, err := readURL(c.Args().First())
	if err != nil {
		return err
	}
	progress.Start(c.Command.HelpName)
	if err := dir.Migrate(url); err != nil {
		return err
	}
	hosts, err := fleetHosts(dir)
	if err != nil {
		return err
	}
	self := ownHost(hosts)
	return tell(c, self, fmt.Sprintf("The ledger is in PostgreSQL now, with its %d entries and the same audience. Further hosts can --join.", self.Leaves))
}

func ownHost(hosts []state.Host) (self state.Host) {
	if i := slices.IndexFunc(hosts, func(h state.Host) bool { return h.Self }); i >= 0 {
		self = hosts[i]
	}
	return self
}

// examineFleet adds what the database says of the fleet, if this host is in one.
func (r *checkUp) examineFleet(dir state.Dir) {
	if !ledger.InFleet(string(dir)) {
		return
	}
	var err error
	if r.Hosts, err = fleetHosts(dir); err != nil {
		r.Ready, r.Problems = false, append(r.Problems, problem{"ledger", true, string(envelope.ReasonOf(err)) + ": " + err.Error(), "docs/fleet.md has the way back from each fault"})
		return
	}
	const spread = "run `talos policy export > fleet.json` on the host that is right, and `talos policy import fleet.json` on the others"
	self := ownHost(r.Hosts)
	if names := hostNames(r.Hosts, func(h state.Host) bool { return h.PolicyDigest != self.PolicyDigest }); names != "" {
		r.Problems = append(r.Problems, problem{"fleet_policy", false, "the policy differs on " + names + ", so an envelope is good on some hosts only", spread})
	}
	if names := hostNames(r.Hosts, func(h state.Host) bool { return h.Signers != self.Signers }); names != "" {
		r.Problems = append(r.Problems, problem{"fleet_trust", false, "other issuers or approvers are trusted on " + names, spread + "; repeat a `talos trust remove` on each"})
	}
}
