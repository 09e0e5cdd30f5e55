// Drives `talos mcp` with the official TypeScript client, and prints the path of each call's bundle.
// Usage: node client.mjs INSTALLED_DIR TALOS, in a folder to grant that has a sibling "canary".
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [installed, talos] = process.argv.slice(2);
const require = createRequire(`${installed}/`);
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const work = process.cwd();
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command: talos, args: ["mcp", "--allow", "fs.write:.", "--agent", "typescript"], env: process.env }));

async function call(name, args) {
  const { isError = false, content, structuredContent } = await client.callTool({ name, arguments: args });
  console.log(structuredContent.evidence);
  return { isError, texts: content.map((block) => block.text), ...structuredContent };
}

const { tools } = await client.listTools();
assert.deepEqual(tools.map((tool) => tool.name).sort(), ["list_dir", "read_file", "run", "write_file"]);
for (const tool of tools) assert.ok(tool.description.includes(`fs.write:${work}`), tool.description);

const text = "héllo 𝄞\n";
assert.equal((await call("write_file", { path: "a/note.txt", content: text })).isError, false);
assert.equal(readFileSync("a/note.txt", "utf8"), text);
assert.deepEqual((await call("read_file", { path: `${work}/a/note.txt` })).texts, [text]);
assert.deepEqual(JSON.parse((await call("list_dir", {})).stdout), { name: "a", type: "dir" });

const ran = await call("run", { argv: ["sh", "-c", "pwd; echo $WORD >&2; exit 3"], cwd: "a", env: { WORD: "word" } });
assert.deepEqual([ran.isError, ran.verdict, ran.exit_code, ran.stdout, ran.stderr], [false, "ALLOW", 3, `${work}/a\n`, "word\n"]);

const refused = await call("read_file", { path: "../canary" });
assert.deepEqual([refused.isError, refused.verdict, refused.consumed, refused.lacking], [true, "DENY", false, `fs.read:${resolve("../canary")}`]);
assert.equal(JSON.parse(refused.texts.at(-1)).reason, "outside_grant");

const absent = await call("read_file", { path: "absent" });
assert.deepEqual([absent.isError, absent.verdict, absent.exit_code], [true, "ALLOW", 1]);
assert.match(absent.stderr, /no such file/);

const long = await call("run", { argv: ["seq", "1000000"] });
assert.deepEqual([long.isError, long.cut, long.stdout_bytes], [false, true, 6888896]);
assert.ok(long.stdout.length < 50000);
assert.match(long.texts[0], /^1\n2\n.*bytes cut here.*\n1000000\n.*for the rest/s);

const binary = await call("run", { argv: ["head", "-c", "9999", "/dev/zero"] });
assert.ok(binary.cut && binary.stdout.length < 3000);
assert.match(binary.stdout, /^\\x00.*binary/s);

await client.close();
