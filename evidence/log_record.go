package evidence

import (
	"errors"

	"github.com/talos/talos/envelope"
)

// A Record is what a host reads back from a statement of its own. No signature was checked for it.
type Record struct {
	Execution
	Payload envelope.Payload // of its envelope; zero if none opened
	Signer  string           // the key id of the evidence key
	Signed
}

// ReadRecord reads a DSSE that Sign made, or a bundle. It is for a host that holds the leaf to compare
// the record's with; anyone else needs a Verifier.
func ReadRecord(file []byte) (Record, error) {
	bundle, err := envelope.Decode[bundleFile](file)
	if err != nil || len(bundle.Signatures) != 1 {
		return Record{}, errors.New("it is not a signed statement")
	}
	s, err := envelope.Decode[statement](bundle.Payload)
	if err != nil {
		return Record{}, err
	}
	record, err := RecordOf(s.Predicate)
	if err == nil && bundle.Proof != "" {
		file, err = bundle.Canonical()
	}
	record.Signer, record.Signed = bundle.Signatures[0].KeyID, Signed{DSSE: file, Leaf: s.Predicate.leaf(record.Payload, file)}
	return record, err
}

// RecordOf returns the record of an execution that is not signed yet.
func RecordOf(x Execution) (record Record, err error) {
	if x.Envelope != nil {
		if record.Payload, err = envelope.Decode[envelope.Payload](x.Envelope.Payload); err != nil || len(x.Envelope.Signatures) != 1 {
			return Record{}, errors.New("its envelope is malformed")
		}
	}
	record.Execution = x
	return record, nil
}
