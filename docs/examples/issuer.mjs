// An issuer for talos, written from docs/formats.md. It needs Node 18 and nothing else.
//
//   openssl genpkey -algorithm ed25519 -out issuer.pem
//   openssl pkey -in issuer.pem -pubout -out issuer.pub
//   talos trust add --role issuer --name gateway issuer.pub    # and give [issuers.gateway] a ceiling in the policy
//   talos policy export > export.json
//   node issuer.mjs gateway issuer.pem export.json request.json fs.read:/srv/app > envelope.json
//   talos exec --envelope envelope.json --request request.json
import { createHash, createPrivateKey, randomBytes, sign } from "node:crypto";
import { readFileSync } from "node:fs";

const [issuer, keyFile, exportFile, requestFile, ...grant] = process.argv.slice(2);
const host = JSON.parse(readFileSync(exportFile, "utf8"));
const request = JSON.parse(readFileSync(requestFile, "utf8"));

// RFC 8785. JavaScript sorts strings by UTF-16 code unit, and JSON.stringify has the shortest escapes.
function canonical(value) {
  if (Array.isArray(value)) return `[${value.map(canonical)}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.keys(value).sort().map((name) => `${JSON.stringify(name)}:${canonical(value[name])}`)}}`;
}
const digest = (text) => "sha256:" + createHash("sha256").update(text).digest("hex");
const nonce = randomBytes(16).toString("hex");
const salted = (text) => digest(nonce + text);

const credentials = [
  /-----begin [a-z ]*private key-----/, /\bakia[0-9a-z]{16}\b/, /\bgh[pousr]_[0-9a-z]{20}/, /\bgithub_pat_[0-9a-z_]{20}/,
  /\bglpat-[0-9a-z_-]{20}/, /\bxox[abprs]-[0-9a-z-]{10}/, /\bsk-(ant-|proj-)[0-9a-z_-]{20}|\bsk-[0-9a-z]{20}/,
  /\b[sr]k_live_[0-9a-z]{16}/, /\baiza[0-9a-z_-]{35}/, /\beyj[0-9a-z_-]{8,}\.eyj[0-9a-z_-]{8,}\./, /:\/\/[^/:@ ]*:[^/@ ]+@/,
  /authorization: *(bearer|basic|token) +[^ $]/, /passw(or)?d=[^ $]/, /secret(_access)?(_key)?=[^ $]/, /token=[^ $]/,
  /api[_-]?key(=|: *)[^ $]/,
];
const isHidden = (argument, i) =>
  credentials.some((pattern) => pattern.test(argument.replace(/[A-Z]/g, (c) => c.toLowerCase()))) ||
  ["--password", "--token", "--secret", "--api-key"].includes(request.argv[i - 1]);

// The public form of a command without input or a terminal. talos refuses the envelope for any other request.
const publicForm = {
  kind: "argv", cwd: request.cwd ?? "", stdin: "none", tty: false, input: "", path: "", content: "",
  argv: request.argv.map((argument, i) => (isHidden(argument, i) ? salted(argument) : argument)),
  hidden: request.argv.flatMap((argument, i) => (isHidden(argument, i) ? [i] : [])),
  env: Object.fromEntries(Object.entries(request.env ?? {}).map(([name, value]) => [name, salted(value)])),
};

const now = Date.now();
const payload = Buffer.from(canonical({
  version: 1, nonce, issuer, tenant: "", agent: "", session: "", decision: randomBytes(16).toString("hex"),
  audience: host.audience, policy_version: host.policy_version, policy_digest: host.policy_digest,
  issued_at: now, expires_at: now + 60_000,
  request_digest: digest(canonical(publicForm)), executable_digest: "",
  grant, denies: [], approvals: 0, ref: "", claims: [], intent: "", instructions_digest: "",
  limits: { timeout_ms: 60_000, memory_bytes: 2 ** 30, pids: 256, output_bytes: 2 ** 24 },
}));

const payloadType = "application/vnd.talos.envelope+json";
const signed = Buffer.concat([Buffer.from(`DSSEv1 ${payloadType.length} ${payloadType} ${payload.length} `), payload]);
const sig = sign(null, signed, createPrivateKey(readFileSync(keyFile))).toString("base64");
console.log(JSON.stringify({ payload: payload.toString("base64"), payloadType, signatures: [{ keyid: "", sig }] }));
