# Sourced by the other scripts: installs what a fresh Debian or Ubuntu machine lacks.
# shellcheck shell=sh
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/talos-tools

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		echo "That takes root, and there is no sudo here; do it as root, then run this again." >&2 && return 1
	fi
}

# need_packages NAME...
need_packages() {
	missing=
	for package; do
		# A program from elsewhere will do, and Debian's could conflict with it, as npm does.
		command -v "$package" >/dev/null && continue
		dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
	done
	[ -n "$missing" ] || return 0
	if ! command -v apt-get >/dev/null; then
		echo "There is no apt-get here; going on as if you had these Debian packages:$missing" >&2
		return 0
	fi
	echo "Installing:$missing" >&2
	# shellcheck disable=SC2086 # a list of words
	as_root sh -c 'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"' - $missing >/dev/null
}

# go_release prints the release that go.mod names, such as go1.26.8.
go_release() { sed -n 's/^go /go/p' "$root/go.mod"; }

# need_go puts a Go that can build talos on PATH, with the C compiler that SQLite needs.
need_go() {
	{ command -v gcc >/dev/null && [ -e /usr/include/stdlib.h ]; } || need_packages gcc libc6-dev
	PATH=$PATH:/usr/local/go/bin
	command -v go >/dev/null || need_packages golang-go ca-certificates
	# From 1.21 on, Go fetches the release that go.mod names. An older one can fetch it as a module.
	[ "$(cd / && go version | sed 's/^[^.]*\.\([0-9]*\).*/\1/')" -lt 21 ] || return 0
	toolchain=golang.org/toolchain@v0.0.1-$(go_release).linux-$(go env GOHOSTARCH)
	goroot=$cache/go/$toolchain
	if [ ! -x "$goroot/bin/go" ]; then
		(cd / && GOMODCACHE=$cache/go go mod download -modcacherw "$toolchain")
		find "$goroot" -name _go.mod -exec sh -c 'cp -f "$1" "${1%_go.mod}go.mod"' - {} \;
		chmod -R +x "$goroot/pkg/tool" "$goroot/bin"
	fi
	unset GOROOT
	PATH=$goroot/bin:$PATH
}

# go_static build|test ARG... makes a static program for $GOARCH, without library parts that only cost start-up time.
go_static() (
	verb=$1 && shift
	arch=$(go env GOARCH)
	if [ "$arch" != "$(go env GOHOSTARCH)" ] && [ -z "${CC:-}" ]; then
		case $arch in
		amd64) export CC=x86_64-linux-gnu-gcc && compiler=gcc-x86-64-linux-gnu ;;
		arm64) export CC=aarch64-linux-gnu-gcc && compiler=gcc-aarch64-linux-gnu ;;
		*) echo "talos runs on amd64 and arm64, not on $arch." >&2 && exit 2 ;;
		esac
		need_packages "$compiler" "libc6-dev-$arch-cross" || exit
	fi
	# Go records the commit when asked, whatever GOFLAGS says, but not in a linked worktree.
	vcs=false commit=
	if [ -e .git ] && changes=$(git status --porcelain 2>/dev/null); then
		if [ -d .git ]; then vcs=true; else commit=$(git rev-parse HEAD)${changes:+, dirty}; fi
	fi
	# fdatasync is as durable as fsync for SQLite, and spares each commit a write of the inode.
	CGO_ENABLED=1 CGO_CFLAGS="-O2 -DHAVE_FDATASYNC=1 -DSQLITE_DEFAULT_MEMSTATUS=0" go "$verb" -trimpath -buildvcs=$vcs \
		-tags netgo,osusergo,sqlite_omit_load_extension,urfave_cli_no_docs \
		-ldflags "-s -w -linkmode external -extldflags -static -X 'main.worktreeCommit=$commit'" "$@"
)

# go_tool PACKAGE@VERSION builds a Go program once, outside the tree, and prints its folder.
go_tool() {
	[ -d "$cache/$1" ] || (cd "$root" && GOBIN=$cache/$1 GOTOOLCHAIN=$(go env GOVERSION | cut -d' ' -f1)+auto go install "$1") >&2 || return
	echo "$cache/$1"
}
