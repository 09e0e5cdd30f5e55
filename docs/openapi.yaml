openapi: 3.1.0
info:
  title: talos serve
  version: "1"
  description: HTTP/1.1 on a Unix socket. The peer's uid is the credential. server.md is the manual.
paths:
  /v1/exec:
    post:
      operationId: exec
      summary: Verify an envelope, consume it and run its request
      requestBody:
        required: true
        description: One Exec. If its request declares a stream or a terminal, any number of Input values may follow.
        content:
          application/json: {schema: {$ref: "#/components/schemas/Exec"}}
      responses:
        "200":
          description: The kernel's verdict, which may be a refusal. Accept chooses the form.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Answer"}}
            application/x-ndjson: {schema: {$ref: "#/components/schemas/Line"}}
            application/vnd.talos.frames: {} # server.md, "Streams"
        default: {$ref: "#/components/responses/Refusal"}
  /v1/cancel:
    post:
      operationId: cancel
      summary: End each call that is under way with an envelope
      requestBody: {$ref: "#/components/requestBodies/About"}
      responses:
        "200":
          description: The call's own answer has its result.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Cancelled"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/outcome:
    post:
      operationId: outcome
      summary: Ask what became of an envelope, and run nothing
      requestBody: {$ref: "#/components/requestBodies/About"}
      responses:
        "200":
          description: How far it has got.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Outcome"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/list:
    post:
      operationId: list
      summary: List the layers that the peer may see
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: The oldest first.
          content:
            application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Summary"}}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/show:
    post:
      operationId: show
      summary: Say how a layer stands with a ref
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: Nothing in it is escaped.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Status"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/diff:
    post:
      operationId: diff
      summary: Show a layer's changes
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: The diff. A body that breaks off is not the whole of it.
          content:
            application/octet-stream: {}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/text:
    post:
      operationId: text
      summary: Return what to sign for an act
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: Sign the text in the namespace.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Signable"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/submit:
    post:
      operationId: submit
      summary: Log a signature, an approval or a waiver
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: Who signed.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Signer"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/merge:
    post:
      operationId: merge
      summary: Merge a layer if its ref's policy lets it
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: The ref has moved unless there is a member refused.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Merge"}}
        default: {$ref: "#/components/responses/Refusal"}
  /v1/layers/instructions:
    post:
      operationId: instructions
      summary: Return the prompt behind a layer
      requestBody: {$ref: "#/components/requestBodies/Review"}
      responses:
        "200":
          description: Only for the server's user and the ref's reviewers.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Instructions"}}
        default: {$ref: "#/components/responses/Refusal"}
  /healthz:
    get:
      operationId: health
      summary: Check the policy, the keys, the ledger and the launcher
      responses:
        "200":
          description: Calls can run.
          content:
            application/json: {schema: {type: object, properties: {status: {const: ok}}}}
        default: {$ref: "#/components/responses/Refusal"}
  /metrics:
    get:
      operationId: metrics
      summary: Counters and gauges
      responses:
        "200":
          description: Prometheus text format.
          content:
            text/plain: {schema: {type: string}}
        default: {$ref: "#/components/responses/Refusal"}
components:
  requestBodies:
    About:
      required: true
      content:
        application/json: {schema: {$ref: "#/components/schemas/About"}}
    Review:
      required: true
      content:
        application/json: {schema: {$ref: "#/components/schemas/Review"}}
  responses:
    Refusal:
      description: Status 400, 403, 404, 408, 413 or 503. This call consumed nothing, though another with the same envelope may have. There is no bundle.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Answer"}}
  schemas:
    Exec:
      type: object
      additionalProperties: false
      required: [envelope, request]
      properties:
        envelope: {type: object, description: The content of the envelope file}
        request: {$ref: "#/components/schemas/Request"}
        approvals: {type: array, maxItems: 16, items: {type: string}, description: The text of each approval file}
        identity: {$ref: "#/components/schemas/Identity"}
        stdin: {type: string, contentEncoding: base64, description: The pinned input or the start of a stream}
        size: {$ref: "#/components/schemas/Size"}
        protect: {type: array, maxItems: 16, items: {type: string}, description: Empty regular files of the caller's that the workload must not change. Paths outside the write grant are ignored}
        instructions: {type: string, description: The text whose SHA-256 the envelope holds. Up to 1 MiB}
    Request:
      type: object
      additionalProperties: false
      properties:
        kind: {enum: [argv, read_file, write_file, delete_file, list_dir, publish, list_draft, discard_draft, query_model, set_property, create_entity, delete_entity], default: argv}
        argv: {type: array, items: {type: string}}
        cwd: {type: string}
        env: {type: object, additionalProperties: {type: string}}
        stdin: {enum: [none, pinned, stream]}
        tty: {type: boolean}
        path: {type: string}
        content: {type: string}
        content_base64: {type: string, contentEncoding: base64}
        model: {$ref: "#/components/schemas/ModelRequest"}
        draft: {type: string, description: The name of a lasting draft of the envelope's ref}
    ModelRequest:
      type: object
      description: What a request about a building model says beyond its path
      additionalProperties: false
      properties:
        select: {type: string}
        offset: {type: integer}
        entity: {type: string}
        property: {type: string}
        value: {description: Any JSON. null removes the property}
        class: {type: string}
        name: {type: string}
    Identity:
      type: object
      additionalProperties: false
      properties:
        tenant: {type: string}
        agent: {type: string}
        session: {type: string}
    Input:
      type: object
      additionalProperties: false
      properties:
        stdin: {type: string, contentEncoding: base64}
        eof: {type: boolean, description: Ends the input}
        size: {$ref: "#/components/schemas/Size"}
    Size:
      type: object
      additionalProperties: false
      properties:
        rows: {type: integer, minimum: 0, maximum: 65535}
        columns: {type: integer, minimum: 0, maximum: 65535}
    Answer:
      type: object
      required: [verdict, reason, message, consumed, exit_code, ended_by, evidence, flags, stdout, stderr]
      properties:
        verdict: {enum: [ALLOW, DENY, ERROR]}
        reason: {type: string, description: A stable code from reference.md}
        message: {type: string}
        consumed: {type: boolean}
        exit_code: {type: integer}
        ended_by: {type: string}
        evidence: {type: string, description: The path of the bundle in the state folder}
        flags: {type: array, items: {type: string}}
        first: {$ref: "#/components/schemas/First"}
        unreached:
          type: array
          description: Up to 16 destinations that the relay refused or could not reach
          items: {type: object, required: [endpoint, cause], properties: {endpoint: {type: string}, cause: {type: string}}}
        layer: {type: string, description: The id of the layer that was published. Its flags are among the flags}
        refused: {$ref: "#/components/schemas/RefusedOp"}
        stdout: {type: string, contentEncoding: base64}
        stderr: {type: string, contentEncoding: base64}
        truncated: {type: boolean, description: A stream had more than 16 MiB or the server's buffer was full. A run that finished is then evidence_failed}
        bundle: {type: object, description: The evidence bundle}
    RefusedOp:
      type: object
      description: What a write, a delete or an edit of a model would have done to the ref
      properties:
        op: {enum: [create, mutate, delete, model.read, model.mutate, model.create, model.delete]}
        path: {type: string}
        lacking: {type: string, description: The capability that the grant lacks}
    First:
      type: object
      description: The run that consumed a replayed envelope
      properties:
        verdict: {enum: [ALLOW, DENY, ERROR]}
        reason: {type: string}
        exit_code: {type: [integer, "null"]}
        ended_by: {type: string}
        evidence: {type: string, description: Empty if the run was on another host of the fleet}
        host: {type: string, description: That host}
    Line:
      type: object
      description: One line of a streamed answer. The last holds the result
      properties:
        stdout: {type: string, contentEncoding: base64}
        stderr: {type: string, contentEncoding: base64}
        result: {$ref: "#/components/schemas/Answer"}
    About:
      type: object
      additionalProperties: false
      required: [envelope]
      properties:
        envelope: {type: object}
        signal: {type: integer, minimum: 1, maximum: 64, description: Record a cancelled run as ended by this signal}
    Outcome:
      type: object
      required: [progress]
      properties:
        progress: {enum: [unused, waiting, running, done]}
        result: {$ref: "#/components/schemas/Answer"}
    Cancelled:
      type: object
      required: [cancelled]
      properties:
        cancelled: {type: boolean}
    Review:
      type: object
      additionalProperties: false
      properties:
        layer: {type: string, description: Its id or at least 4 digits of it}
        ref: {type: string, description: The target ref; by default the layer's own}
        act: {enum: [sign, approve, waive, merge]}
        checks: {type: array, items: {type: string}, description: Of a waiver}
        signature: {type: string, description: An armoured SSHSIG over the step's text}
        format: {enum: [patch, color, html], default: patch}
        binary: {type: boolean, description: Show binary files as lines too}
    Signable:
      type: object
      properties:
        step: {$ref: "#/components/schemas/Review"}
        namespace: {type: string}
        text: {type: string}
    Signer:
      type: object
      properties:
        name: {type: string}
        key: {type: string}
    Summary:
      type: object
      properties:
        id: {type: string}
        ref: {type: string}
        tenant: {type: string}
        author: {$ref: "#/components/schemas/Author"}
        time: {type: integer, description: Unix milliseconds}
        intent: {type: string}
        changes: {type: integer}
        flags: {type: array, items: {type: string}}
        merged: {type: array, items: {type: string}, description: The refs that have it}
        damage: {type: string, description: Why its file cannot be read}
    Author:
      type: object
      properties:
        kind: {enum: [agent, human]}
        principal: {type: string}
    Status:
      type: object
      properties:
        id: {type: string}
        ref: {type: string}
        tenant: {type: string}
        author: {$ref: "#/components/schemas/Author"}
        time: {type: integer, description: Unix milliseconds}
        intent: {type: string}
        changes: {type: integer}
        flags: {type: array, items: {type: string}}
        merged: {type: array, items: {type: string}, description: The refs that have it}
        damage: {type: string, description: Why its file cannot be read}
        base: {type: string}
        envelope: {type: string}
        instructions_digest: {type: string}
        grant: {type: array, items: {type: string}}
        denies: {type: array, items: {type: string}}
        scope_claim: {type: array, items: {type: string}}
        dropped: {type: array, items: {type: string}}
        target: {type: string}
        tier: {enum: [green, yellow, red]}
        ops: {type: array, items: {$ref: "#/components/schemas/Op"}}
        protected: {type: array, items: {type: string}}
        marks: {type: array, items: {$ref: "#/components/schemas/Mark"}}
        approvals: {type: integer}
        approvals_needed: {type: integer}
        checks: {type: array, items: {$ref: "#/components/schemas/Check"}}
        lacks: {type: array, items: {$ref: "#/components/schemas/Lack"}}
    Op:
      type: object
      properties:
        op: {type: string}
        path: {type: string}
        tier: {enum: [green, yellow, red]}
        change: {type: string, description: "In a building model, the op as a sentence"}
    Mark:
      type: object
      properties:
        act: {enum: [sign, approve, waive]}
        by: {$ref: "#/components/schemas/Signer"}
        time: {type: integer, description: Unix milliseconds}
        checks: {type: array, items: {type: string}}
        void: {type: string, description: Why it does not count}
    Check:
      type: object
      properties:
        name: {type: string}
        state: {enum: [pending, passed, failed, NOT_RUN, waived]}
        note: {type: string}
    Lack:
      type: object
      properties:
        reason: {type: string}
        cause: {type: string}
        next: {type: string}
    Merge:
      type: object
      properties:
        ref: {type: string}
        layer: {type: string}
        height: {type: integer}
        stack: {type: string}
        checks: {type: array, items: {$ref: "#/components/schemas/Check"}}
        output: {type: string, contentEncoding: base64, description: The last 64 KiB that the checks printed}
        refused: {$ref: "#/components/schemas/Lack"}
    Instructions:
      type: object
      properties:
        digest: {type: string}
        text: {type: string}
