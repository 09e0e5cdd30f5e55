package kernel

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/talos/talos/envelope"
	"github.com/talos/talos/evidence"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/worker"
)

// publishRun makes a layer of what a run left in a fresh draft, whatever its exit code. What it left
// in a lasting one is made durable.
func (e *execution) publishRun(ctx context.Context) error {
	if e.edits() {
		return errDraft("sync the draft", e.draft.Sync(), "check the disk")
	}
	if e.draft == nil || e.draft.lasting || e.outcome == nil {
		return nil
	}
	var err error
	if e.outcome.EndedBy != "revoked" && e.outcome.EndedBy != "ledger" && e.outcome.EndedBy != "disk" {
		_, err = e.publishDraft(ctx)
	}
	if err != nil || e.outcome.EndedBy == "disk" {
		e.draft.FreeRoom() // the verdict may need it
	}
	return errDraft("publish the run's changes", err, "run it again")
}

// actOnDraft stands in for the run of a request that is about a whole draft, or is a query.
func (e *execution) actOnDraft(ctx context.Context) (err error) {
	if e.consumption == nil {
		return errors.New("the envelope was not consumed")
	}
	started, outcome := time.Now(), worker.Outcome{Ending: worker.Ending{By: "exit"}}
	var ops []layer.Op
	kind := e.finding.request.Kind
	switch kind {
	case envelope.KindPublish:
		if ops, err = e.publishDraft(ctx); e.layer == nil {
			outcome.Flags = []string{"nothing_new"}
		}
	case envelope.KindDiscardDraft:
		if e.draft.Draft == nil {
			err = e.draft.site.Remove(ctx, e.draft.key)
		} else {
			e.draft.Discard()
		}
	case envelope.KindListDraft:
		var p *pending
		if p, err = e.draft.pending(ctx); err == nil {
			ops, err = e.draft.ops(p)
			p.Close()
		}
	}
	listing := append(e.list(ops, kind == envelope.KindListDraft), e.answer...)
	if len(listing) > 0 {
		_, err = cmp.Or(e.call.Streams.Stdout, io.Discard).Write(listing)
	}
	if err != nil {
		return errDraft("finish "+string(kind), err, "the draft is kept: try again")
	}
	outcome.Stdout, outcome.Stderr = worker.Output{Sum: sha256.Sum256(listing), Bytes: int64(len(listing))}, worker.Output{Sum: sha256.Sum256(nil)}
	e.outcome = runRecord(outcome, started, nil)
	return nil
}

// errDraft makes any failure an ERROR, as it must be once the envelope is consumed.
func errDraft(what string, err error, next string) error {
	if err == nil {
		return nil
	}
	return envelope.Refuse(envelope.PublishFailed, "cannot "+what+": "+err.Error(), next)
}

// publishDraft stores the draft's changes as a layer, unless there is nothing new. It flags, and never
// trims. The layer counts only once attest has logged a verdict that names it.
func (e *execution) publishDraft(ctx context.Context) ([]layer.Op, error) {
	p, err := e.draft.pending(ctx)
	if err != nil {
		return nil, err
	}
	defer p.Close()
	if !e.draft.isNew(p) {
		return nil, nil
	}
	if revoked, err := e.log.Revoked(e.consumption); revoked || err != nil {
		return nil, cmp.Or(err, errors.New("its authority has been revoked"))
	}
	ops, err := e.draft.ops(p)
	if err != nil {
		return nil, err
	}
	m := layer.ManifestOf(e.finding.envelope)
	m.Base, m.Dropped, m.Flags, m.Time = p.base, p.dropped, e.flags(ops), max(time.Now().UnixMilli(), e.now.UnixMilli())
	m.Calls, err = e.draft.Calls()
	if _, sound := SoundCalls(e.log, e.finding.payload.Issuer, m.Calls); err != nil || !sound {
		m.Calls, m.Flags = nil, append(m.Flags, layer.SuspectEdits)
	}
	l, err := p.Finish(m)
	if err != nil {
		return nil, err
	}
	e.layer = &evidence.Layer{ID: l.ID, Ref: l.Ref, Flags: l.Flags}
	return ops, nil
}

func (e *execution) flags(ops []layer.Op) []string {
	return layer.Flags(ops, e.finding.terms.Grant, e.finding.terms.Claim)
}

// list returns one JSON object a line for each op, or for each that earns a flag.
func (e *execution) list(ops []layer.Op, all bool) (listing []byte) {
	for _, op := range ops {
		if flags := e.flags([]layer.Op{op}); all || len(flags) > 0 {
			var change, lacking string
			if grant := e.finding.terms.Grant; op.Part != nil && grant.ReadsAll() { // else they could name what it may not read
				if needed, lacks := op.Lacks(grant); lacks {
					lacking = envelope.Escape(needed.String())
				}
				change = op.Sentence()
			}
			line, _ := json.Marshal(struct { // an escaped path always encodes
				Op      string   `json:"op"`
				Path    string   `json:"path"`
				Change  string   `json:"change,omitzero"`
				Lacking string   `json:"lacking,omitzero"`
				Flags   []string `json:"flags,omitempty"`
			}{verb(op), envelope.Escape(op.Path), change, lacking, flags})
			listing = append(append(listing, line...), '\n')
		}
	}
	return listing
}
