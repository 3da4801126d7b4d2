package broker

import (
	"fmt"
	"regexp"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire"
)

// Transform returns the subject transform with which the command stream files commands.
func Transform(n wire.Namespace, p wire.Partitioning) *jetstream.SubjectTransformConfig {
	return &jetstream.SubjectTransformConfig{
		Source:      string(n) + ".cmd.*.*.*",
		Destination: fmt.Sprintf("%s.%s.{{partition(%d,1,3)}}.{{wildcard(1)}}.{{wildcard(2)}}.{{wildcard(3)}}", n, p.Token, p.Count),
	}
}

var partitionCall = regexp.MustCompile(`\.part(\d*)\.\{\{partition\((\d+),`)

// PartitioningOf reads the command stream's configuration. The count is 0 if the stream does not partition.
func PartitioningOf(config jetstream.StreamConfig) wire.Partitioning {
	if config.SubjectTransform == nil {
		return wire.Partitioning{}
	}
	match := partitionCall.FindStringSubmatch(config.SubjectTransform.Destination)
	if match == nil {
		return wire.Partitioning{}
	}
	count, _ := strconv.Atoi(match[2]) // 0 is the answer for nonsense
	if match[1] == "" {
		return wire.FirstPartitioning(count)
	}
	return wire.LaterPartitioning(count)
}
