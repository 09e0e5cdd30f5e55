package ledger

import (
	"fmt"
	"math"
	"time"

	"github.com/talos/talos/envelope"
)

// rejoin recovers a host of a fleet. It verifies the host's log without holding up the others, and
// then gives the fleet a new audience, unless another host did that after the loss that this one suffered.
func (r *recovery) rejoin() error {
	f, err := openFleet(r.dir, FleetFile)
	if err != nil {
		return err
	}
	defer f.close()
	if r.mark != nil && r.mark.tag != uint32(f.ID) {
		r.mark, r.MarkSize = nil, -1
	}
	return f.use(time.Now().Add(callWait), func(c *conn) error {
		if !c.hasFleet() {
			f.found(c, string(f.Lineage), 0)
			c.exec("COMMIT")
			c.send()
		}
		c.pg.deadline = time.Time{}
		c.expect(beginSnapshot)
		from := f.load(c)
		if c.err != nil {
			return c.err
		}
		action, err := r.keepOrReplace(f, c, from)
		if err != nil {
			return err
		}
		for c.pg.deadline = time.Now().Add(callWait); ; {
			t, s := f.newTx(c, f.load(c))
			if t.err == nil && t.log.size != r.LogSize {
				return errDatabase("a commit of this host arrived during the recovery")
			}
			r.renew(f, t, s)
			if r.write(t, action); t.err == nil {
				c.fail(s.commit())
			}
			if t.err == nil {
				return installMark(r.dir, t.markAt(0), markName)
			}
			if !c.again(false) {
				return nil
			}
		}
	})
}

// keepOrReplace verifies the host's log. One that fails goes to a host of its own, with a negative id.
func (r *recovery) keepOrReplace(f *fleet, c *conn, from snapshot) (action string, _ error) {
	t, _ := f.newTx(c, from)
	if r.mark != nil {
		t.mark = *r.mark
	}
	if !from.opened {
		t.fail(errCorrupt("this host's head is missing or not its own"))
	}
	if (&audit{tx: t, recovery: r}).verify(); t.err == nil {
		t.fail(t.keepRevocations(r.dir))
	}
	err := c.finish(nil)
	if err == nil {
		r.Kept, r.LogSize = true, t.log.size
		return fmt.Sprintf("kept the log of %d leaves", r.LogSize), nil
	} else if envelope.ReasonOf(err) != envelope.LedgerCorrupt {
		return "", err
	}
	aside := -randomID()
	r.Forked, r.dropped = false, nil // they were about the log that goes
	if len(from.sealed) > 0 {
		r.Aside = fmt.Sprintf("the rows of host %d in the database", aside)
	}
	for _, name := range []string{"hosts", "all_leaves", "all_consumptions", "all_unfinished", "all_bundles", "all_revocations", "all_mentions", "all_stacks"} {
		c.exec("UPDATE "+name+" SET host = ? WHERE host = me()", aside)
	}
	// No transaction takes this head until the recovery is committed: it has no audience.
	f.addHost(c, head{}, sums{})
	c.send()
	return fmt.Sprintf("began a new log (%s)", envelope.LedgerCorrupt), c.finish(nil)
}

// renew chooses the audience and the floor, by the database's clock.
func (r *recovery) renew(f *fleet, t *tx, s *shared) {
	r.leaf.Time, s.alone = s.present(), true
	generation := uint32(0)
	if f.Lineage.has(s.audience, s.salt) {
		generation = f.Lineage.generation(s.audience)
	}
	if r.Kept {
		generation = max(generation, f.Lineage.generation(t.audience))
	}
	if r.mark != nil {
		generation = max(generation, f.Lineage.generation(r.mark.audience))
		if t.serial.before(r.mark.serial) {
			t.serial = r.mark.serial
		}
	}
	if r.mark != nil && s.lost == "" && f.newer(s.snapshot, r.mark.audience) && f.loss(s.snapshot, *r.mark) != "" {
		r.leaf.Audience, r.leaf.Floor = s.audience, s.floor
	} else {
		if generation == math.MaxUint32 {
			t.fail(errCorrupt("the fleet has no audience left"))
		}
		s.salt = s.timeline + " " + envelope.NewID()
		r.leaf.Audience, r.leaf.Floor = f.Lineage.audience(generation+1, s.salt), r.leaf.Time-1
	}
	r.Audience = r.leaf.Audience
}
