package envelope

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"strings"
	"unicode/utf8"
)

// Limits of a request. Linux itself takes no argument over 128 KiB.
const (
	MaxArgumentSize  = 128<<10 - 1
	MaxArgumentsSize = 2 << 20  // arguments and environment together, with a pointer and a NUL each
	MaxInputSize     = 64 << 20 // pinned input, or the content of a write
	MaxRequestSize   = 128 << 20
	maxPathSize      = 4095

	MaxInstructionsSize = 1 << 20 // they travel beside a request
)

// RefRoot is where a worker sees its ref's tree, and what a request's relative paths start from.
const RefRoot = "/talos/ref"

// Kind says what a request does.
type Kind string

// The kinds of request.
const (
	KindArgv      Kind = "argv"
	KindReadFile  Kind = "read_file"
	KindWriteFile Kind = "write_file"
	KindListDir   Kind = "list_dir"

	KindDeleteFile Kind = "delete_file" // only in a ref

	KindPublish      Kind = "publish"
	KindListDraft    Kind = "list_draft"
	KindDiscardDraft Kind = "discard_draft"
)

// OnDraft reports whether k acts on a whole draft, which takes no worker.
func (k Kind) OnDraft() bool { return k == KindPublish || k == KindListDraft || k == KindDiscardDraft }

// StdinMode says where a command's standard input comes from.
type StdinMode string

// The modes of standard input.
const (
	StdinNone   StdinMode = "none"
	StdinPinned StdinMode = "pinned" // the bytes of Request.Input, covered by the request digest
	StdinStream StdinMode = "stream" // whatever the caller sends during the run
)

// A Request is one operation with its real values, as a request file holds it.
type Request struct {
	Kind  Kind              `json:"kind,omitzero"` // default: argv
	Argv  []string          `json:"argv,omitempty"`
	Cwd   string            `json:"cwd,omitzero"` // default: the ref's tree, or else the worker's private home
	Env   map[string]string `json:"env,omitempty"`
	Stdin StdinMode         `json:"stdin,omitzero"` // default: none, or stream with TTY
	TTY   bool              `json:"tty,omitzero"`
	Input []byte            `json:"-"` // travels beside the request

	Path          string  `json:"path,omitzero"`
	Content       *string `json:"content,omitzero"`
	ContentBase64 Base64  `json:"content_base64,omitzero"`

	Model ModelRequest `json:"model,omitzero"`

	Draft string `json:"draft,omitzero"` // a lasting draft of the envelope's ref; default: one for this run alone
}

// ParseRequest reads a request file. Check it once its Input is set.
func ParseRequest(file []byte) (Request, error) {
	if len(file) > MaxRequestSize {
		return Request{}, Refuse(MalformedRequest, "the request is larger than 128 MiB", "pass large data as a granted file")
	}
	request, err := DecodeText[Request](file)
	if err != nil {
		return Request{}, Refuse(MalformedRequest, "the request is malformed: "+err.Error(), `write it like {"argv": ["ls", "-l"]}`)
	}
	return request, nil
}

// Filled returns r with its defaults written out.
func (r Request) Filled() Request {
	r.Kind = cmp.Or(r.Kind, KindArgv)
	if r.TTY {
		r.Stdin = cmp.Or(r.Stdin, StdinStream)
	}
	r.Stdin = cmp.Or(r.Stdin, StdinNone)
	r.Cwd, r.Path = fromRefRoot(r.Cwd), fromRefRoot(r.Path)
	return r
}

// fromRefRoot cleans nothing, so that a path with ".." stays one that is refused.
func fromRefRoot(name string) string {
	switch {
	case name == "" || path.IsAbs(name):
		return name
	case name == ".":
		return RefRoot
	}
	return RefRoot + "/" + name
}

// WithDefaults returns r with those of the variables that it does not set itself, if it is a command.
func (r Request) WithDefaults(env map[string]string) Request {
	if len(env) > 0 && r.Filled().Kind == KindArgv {
		env = maps.Clone(env)
		maps.Copy(env, r.Env)
		r.Env = env
	}
	return r
}

// Data returns what a write_file request writes.
func (r Request) Data() []byte {
	if r.Content != nil {
		return []byte(*r.Content)
	}
	return r.ContentBase64
}

// Size returns the length of Data, without copying it.
func (r Request) Size() int {
	if r.Content != nil {
		return len(*r.Content)
	}
	return len(r.ContentBase64)
}

// Check refuses a request that is ambiguous, too large, or that no kernel would run.
func (r Request) Check() error {
	if err := r.Filled().check(); err != nil {
		return Refuse(MalformedRequest, "the request is malformed: "+err.Error(), "correct the request")
	}
	return nil
}

func (r Request) check() error {
	hasContent := r.Content != nil || r.ContentBase64 != nil
	bare := len(r.Argv)+len(r.Env)+len(r.Cwd)+len(r.Input) == 0 && r.Stdin == StdinNone && !r.TTY
	if err := CheckName("draft", r.Draft); err != nil {
		return err
	}
	if err := r.Model.check(r.Kind); err != nil {
		return err
	}
	switch r.Kind {
	case KindPublish, KindListDraft, KindDiscardDraft:
		return require(r.Draft != "" && bare && r.Path == "" && !hasContent, string(r.Kind)+` takes a "draft" and nothing else`)
	case KindArgv:
		return firstError(require(r.Path == "" && !hasContent, `"path" and "content" need a "kind": read_file, write_file, delete_file or list_dir`), r.checkCommand())
	case KindReadFile, KindWriteFile, KindDeleteFile, KindListDir, KindQueryModel, KindSetProperty, KindCreateEntity, KindDeleteEntity:
		return firstError(
			require(bare, "a file action takes no argv, cwd, env, stdin or tty"),
			require(r.Kind == KindWriteFile || !hasContent, "only write_file takes content"),
			require(r.Kind != KindWriteFile || hasContent, `write_file needs content; "content": "" empties the file`),
			require(r.Content == nil || r.ContentBase64 == nil, `give "content" or "content_base64", not both`),
			require(r.Size() <= MaxInputSize, "the content is larger than 64 MiB"),
			CheckPath("path", r.Path))
	default:
		return fmt.Errorf("unknown kind %s: use argv, read_file, write_file, delete_file, list_dir, publish, list_draft, discard_draft, query_model, set_property, create_entity or delete_entity", Quote(string(r.Kind)))
	}
}

func (r Request) checkCommand() error {
	total := 0
	fits := func(s string) bool {
		total += len(s) + 9
		return len(s) <= MaxArgumentSize && !strings.Contains(s, "\x00")
	}
	for i, argument := range r.Argv {
		if !fits(argument) {
			return fmt.Errorf("argument %d holds a NUL or is 128 KiB or longer", i)
		}
	}
	for name, value := range r.Env {
		if err := firstError(CheckName("variable name", name), require(name != "" && !strings.Contains(name, "="), `a variable's name is empty or holds "="`)); err != nil {
			return err
		}
		if !fits(name + "=" + value) {
			return fmt.Errorf("variable %s holds a NUL or is 128 KiB or longer", Quote(name))
		}
	}
	return firstError(
		require(len(r.Argv) > 0 && r.Argv[0] != "", "it names no command"),
		require(total <= MaxArgumentsSize, "arguments and environment are larger than 2 MiB"),
		require(r.Stdin == StdinNone || r.Stdin == StdinPinned || r.Stdin == StdinStream, `"stdin" must be none, pinned or stream`),
		require(r.Stdin == StdinPinned || len(r.Input) == 0, `input was given, but "stdin" is not "pinned"`),
		require(r.Stdin == StdinStream || !r.TTY, "a terminal takes its input as a stream"),
		require(len(r.Input) <= MaxInputSize, "pinned input is larger than 64 MiB"),
		CheckPath("cwd", cmp.Or(r.Cwd, "/")))
}

// CheckPath refuses a path that is not canonical, so that comparing paths as text is sound.
func CheckPath(what, p string) error {
	switch {
	case len(p) > maxPathSize:
		return fmt.Errorf("the %s is longer than %d bytes", what, maxPathSize)
	case LooksSecret(p):
		return fmt.Errorf("the %s looks like a credential, and would stand in the evidence", what)
	case !utf8.ValidString(p) || strings.Contains(p, "\x00"):
		return fmt.Errorf("the %s %s holds a NUL or is not UTF-8", what, Quote(p))
	case !path.IsAbs(p) || path.Clean(p) != p:
		return fmt.Errorf(`the %s %s must be absolute, without ".", ".." or a spare "/"`, what, Quote(p))
	}
	return nil
}

// CheckInstructions refuses a prompt that is too large, or that JSON cannot carry.
func CheckInstructions(text []byte) error {
	if len(text) > MaxInstructionsSize || !utf8.Valid(text) {
		return Refuse(BadInput, "the instructions are larger than 1 MiB, or are not UTF-8", "shorten them, or save them as UTF-8")
	}
	return nil
}
