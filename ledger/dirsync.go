package ledger

/*
#include <string.h>

typedef int (*opener)(const char *path, int *fd);

// The start of sqlite3_vfs, which is part of SQLite's stable ABI: https://sqlite.org/c3ref/vfs.html.
struct vfs {
	int version, file_size, max_path;
	void *unused[16];
	int (*set_system_call)(struct vfs *, const char *, opener);
	opener (*get_system_call)(struct vfs *, const char *);
};
extern struct vfs *sqlite3_vfs_find(const char *);

static opener open_directory;

static int unless_ledger_wal(const char *path, int *fd) {
	const char *name = strrchr(path, '/');
	return name && !strcmp(name, "/ledger.db-wal") ? 14 : open_directory(path, fd); // SQLITE_CANTOPEN
}

static void skip_folder_sync(void) {
	struct vfs *v = sqlite3_vfs_find("unix");
	if (v && v->version >= 3 && (open_directory = v->get_system_call(v, "openDirectory")))
		v->set_system_call(v, "openDirectory", unless_ledger_wal);
}
*/
import "C"

import "sync"

// SQLite syncs the WAL's folder once per connection in case the WAL is new, which would be a third
// sync in every one-shot run. It does without when it cannot open the folder, and skipFolderSync
// tells it so for a ledger's WAL alone. Ledger.prepareWAL syncs the folder when the WAL is new.
var skipFolderSync = sync.OnceFunc(func() { C.skip_folder_sync() })
