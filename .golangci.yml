version: "2"
run:
  build-tags: [generate]
linters:
  default: standard
  enable: [depguard, errorlint, gocritic, misspell, nilerr, nolintlint, revive, unconvert, unparam, usetesting]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    misspell:
      ignore-rules: [cancelled]
    nolintlint:
      require-explanation: true
      require-specific: true
    # Which of our packages each package may import. Tests may import any.
    depguard:
      rules:
        envelope:
          list-mode: lax
          files: ["**/envelope/**", "!$test"]
          deny: &ours [{ pkg: github.com/talos/talos, desc: "see docs/architecture.md" }]
        worker:
          list-mode: lax
          files: ["**/worker/**", "!$test"]
          allow: [github.com/talos/talos/worker]
          deny: *ours
        policy:
          list-mode: lax
          files: ["**/policy/**", "!$test"]
          allow: [github.com/talos/talos/policy, github.com/talos/talos/envelope]
          deny: *ours
        ledger:
          list-mode: lax
          files: ["**/ledger/**", "!$test"]
          allow: [github.com/talos/talos/ledger, github.com/talos/talos/envelope]
          deny: *ours
        layer:
          list-mode: lax
          files: ["**/layer/**", "!$test"]
          allow:
            - github.com/talos/talos/layer
            - github.com/talos/talos/envelope
            - github.com/talos/talos/policy
            - github.com/talos/talos/ledger
          deny: *ours
        evidence:
          list-mode: lax
          files: ["**/evidence/**", "!$test"]
          allow:
            - github.com/talos/talos/evidence
            - github.com/talos/talos/envelope
            - github.com/talos/talos/policy
          deny: *ours
        kernel:
          list-mode: lax
          files: ["**/kernel/**", "!$test"]
          deny:
            - { pkg: github.com/talos/talos/gateway, desc: "see docs/architecture.md" }
            - { pkg: github.com/talos/talos/tests, desc: "see docs/architecture.md" }
        explain:
          list-mode: lax
          files: ["!**/cmd/talos/explain.go"]
          deny: [{ pkg: github.com/talos/talos/kernel/explain, desc: "only talos run --explain may trace a workload" }]
        json:
          list-mode: lax
          files: ["!$test"]
          deny: [{ pkg: encoding/json, desc: "it ignores case, merges duplicates and repairs bad UTF-8" }]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
