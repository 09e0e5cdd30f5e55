package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/talos/talos/envelope"
	"github.com/talos/talos/kernel/state"
	"github.com/talos/talos/layer"
	"github.com/talos/talos/layer/model"
	"github.com/talos/talos/ledger"
	"github.com/talos/talos/policy"
	"github.com/talos/talos/worker"
)

// A draft is the one that a call works on. While it is open, no other call has it.
type draft struct {
	*layer.Draft // nil for a lost one, which can only be discarded
	key          string
	log          *ledger.Ledger
	site         layer.Site
	ref          string
	scratch      func(string) bool
	lasting      bool
	models       model.Judge
}

// SiteOf returns where a state folder keeps its heads and drafts.
func SiteOf(dir state.Dir, log *ledger.Ledger, rules *policy.Policy) layer.Site {
	return layer.Site{Store: layer.Store(dir.Path(state.Layers)), UID: rules.Worker.UID, Stack: log.Stack}
}

// openDraft opens the lasting draft that a payload's holder means by name, or without one a fresh draft.
func openDraft(ctx context.Context, dir state.Dir, log *ledger.Ledger, rules *policy.Policy, p envelope.Payload, name string) (*draft, error) {
	tip, err := log.Tip(p.Ref)
	if err != nil {
		return nil, err
	}
	d := &draft{log: log, ref: p.Ref, lasting: name != "", scratch: rules.Ref(p.Ref).IsScratch, site: SiteOf(dir, log, rules)}
	if name == "" {
		d.Draft, err = d.site.Fresh(ctx, p.Ref, tip)
		return d.opened(ctx, name, err)
	}
	// One envelope answers for a layer, so none with other terms may have added to it.
	grant, denies, claim := layer.TermsOf(p)
	binding := envelope.Sum(fmt.Appendf(nil, "%q%q%q", grant, denies, claim))
	d.key = envelope.Sum(fmt.Appendf(nil, "%q", []string{p.Issuer, p.Tenant, p.Agent, p.Session, p.Ref, name})).Hex()
	d.Draft, err = d.site.Lasting(ctx, p.Ref, tip, d.key, string(binding))
	if err == nil && d.Base.Tip != tip && d.settled(ctx) {
		d.Discard()
		d.Close()
		d.Draft, err = d.site.Lasting(ctx, p.Ref, tip, d.key, string(binding))
	}
	return d.opened(ctx, name, err)
}

func (d *draft) opened(ctx context.Context, name string, err error) (*draft, error) {
	switch {
	case err == nil:
		return d, nil
	case errors.Is(err, layer.ErrDraftBound):
		return nil, envelope.Refuse(envelope.DraftMismatch, "draft "+envelope.Quote(name)+" was begun with other file.* or model.* capabilities, denies or claim", "pass the same ones, or name another draft")
	case errors.Is(err, layer.ErrDraftLost):
		return d, envelope.Refuse(envelope.DraftLost, "draft "+envelope.Quote(name)+" was begun under another worker.uid", "set that back, or pass --discard-draft")
	case ctx.Err() != nil:
		return nil, errCancelled()
	case envelope.ReasonOf(err) == envelope.InternalError:
		return nil, envelope.Refuse(envelope.BadState, "cannot open a draft: "+err.Error(), "make the state folder writable, with room to spare")
	}
	return nil, err
}

// prepare sees to the instructions, the draft and the op, where the call has them.
func (e *execution) prepare(ctx context.Context) error {
	if !e.finding.passed {
		return errors.New("the envelope was not verified")
	}
	e.action = e.call.Request
	err := e.keepInstructions()
	if err == nil && e.finding.payload.Ref != "" {
		err = e.enterDraft(ctx)
	}
	e.prepared = err == nil
	return err
}

func (e *execution) enterDraft(ctx context.Context) (err error) {
	if e.log, err = e.ledger(); err != nil {
		return err
	}
	e.draft, err = openDraft(ctx, e.dir, e.log, e.rules.host.Policy, e.finding.payload, e.finding.request.Draft)
	if err == nil {
		return e.checkOp()
	} else if envelope.ReasonOf(err) == envelope.DraftLost && e.finding.request.Kind == envelope.KindDiscardDraft {
		return nil
	}
	return err
}

// edits reports whether the call can change a lasting draft.
func (e *execution) edits() bool {
	kind := e.finding.request.Kind
	return e.draft != nil && e.draft.lasting && kind != envelope.KindReadFile && kind != envelope.KindListDir
}

// beginDraft comes between the consumption and the run, which end ends.
func (e *execution) beginDraft(ctx context.Context, end func(error)) error {
	if e.draft != nil {
		watchRoom(ctx, e.draft.Draft, end)
	}
	if !e.edits() {
		return nil
	}
	return errDraft("note the call in its draft", e.draft.Begin(e.finding.payload.Nonce), "check the disk")
}

// watchRoom ends a run before its draft fills the disk that the ledger needs.
func watchRoom(ctx context.Context, d *layer.Draft, end func(error)) {
	d.WatchRoom(ctx, func() { end(worker.Ending{By: "disk", ExitCode: worker.ExitLimit}) })
}

// maxCalls is how many a manifest lists.
const maxCalls = 10_000

// SoundCalls returns the verdicts of the calls that could change a draft. It reports false if one of them has been
// revoked since, or may have left torn files, and also if that cannot be told.
func SoundCalls(log *ledger.Ledger, issuer string, nonces []string) (verdicts []ledger.Entry, sound bool) {
	if len(nonces) > maxCalls {
		return nil, false
	}
	for _, nonce := range nonces {
		_, verdict, err := log.Outcome(issuer, nonce)
		if err != nil || verdict == nil || verdict.Leaf.Verdict != envelope.Allow || log.CheckVoid(*verdict) != nil {
			return nil, false
		}
		verdicts = append(verdicts, *verdict)
	}
	return verdicts, true
}

// closeDraft comes after the attestation, since only then does a layer count as published.
func (e *execution) closeDraft(result *Result) {
	if e.draft == nil || e.draft.Draft == nil {
		return
	}
	if result.Verdict == envelope.Allow && e.finding.request.Kind == envelope.KindPublish {
		if e.draft.NotePublished(); e.layer != nil {
			e.draft.noteLayer(e.layer.ID)
		}
	}
	e.draft.Close()
}

// checkOp matches a write, a delete or an edit of a model against the grant, by the ops that
// publishing would derive from it.
func (e *execution) checkOp() error {
	if e.finding.request.Kind.OnModel() {
		if err := e.prepareModel(); err != nil {
			return err
		}
	}
	action := e.action.Filled()
	name, inRef := strings.CutPrefix(action.Path, envelope.RefRoot+"/")
	if !inRef || action.Kind != envelope.KindWriteFile && action.Kind != envelope.KindDeleteFile ||
		e.draft.scratch(name) || slices.ContainsFunc(strings.Split(name, "/"), layer.IsGit) {
		return nil
	}
	before, err := e.draft.Base.Node(name)
	if err != nil {
		return err
	}
	var after model.Version
	if action.Kind == envelope.KindWriteFile {
		after = model.Holding(action.Data(), before.Perm)
	}
	ops, err := e.draft.models.Change(name, model.Of(before), after)
	for _, op := range ops {
		if lacking, lacks := op.Lacks(e.finding.terms.Grant); lacks {
			return e.refuseOp(op, lacking)
		}
	}
	return err
}

func (e *execution) refuseOp(op layer.Op, lacking policy.Capability) error {
	grant, what, next := e.finding.terms.Grant, envelope.Quote(op.Path), "add it with --allow"
	if op.PermittedBy(policy.Grant{Allow: grant.Reading().Allow}) {
		next = "remove the --deny that covers it"
	}
	if !grant.ReadsAll() {
		lacking = e.discreet(lacking)
	} else if op.Part != nil {
		what += " (" + op.Sentence() + ")"
	}
	e.refused = &envelope.RefusedOp{Op: verb(op), Path: op.Path, Lacking: lacking.String()}
	return envelope.Refuse(envelope.OutsideGrant, fmt.Sprintf("%s of %s needs %s, which the grant lacks%s",
		e.finding.request.Kind, what, envelope.Quote(lacking.String()), model.Hint(op, grant)), next)
}

func verb(op layer.Op) string { return strings.TrimPrefix(string(op.Needs.Name), "file.") }

// keepInstructions stores the prompt that came with the call, if it is the one that was signed for.
// An envelope that names a prompt does not run until reviewers can read it.
func (e *execution) keepInstructions() error {
	text, signed := e.call.Instructions, e.finding.payload.InstructionsDigest
	if len(text) == 0 && signed != envelope.Sum(nil) {
		if _, err := e.dir.Instructions(signed); err != nil && signed != "" {
			return envelope.Refuse(envelope.RequestMismatch, "the envelope names instructions that this host does not have", "pass the same --instructions as to `talos authorize`")
		}
		return nil
	}
	if envelope.Sum(text) != signed {
		return envelope.Refuse(envelope.RequestMismatch, "the instructions are not those whose digest the envelope holds", "pass the same --instructions as to `talos authorize`")
	}
	if err := envelope.CheckInstructions(text); err != nil {
		return err
	}
	return e.dir.KeepInstructions(text)
}
