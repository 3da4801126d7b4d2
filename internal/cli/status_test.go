package cli

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/status"
)

func TestIdlePartitionsInARowAreGivenAsARange(t *testing.T) {
	var partitions []status.Partition
	for i, owner := range "aaabaaaaa" {
		partitions = append(partitions, status.Partition{Partition: i, Owner: string(owner), Strays: i == 8})
	}
	require.Equal(t, "partitions 0-2, 4-7, strays", describePartitions(partitions, "a"))
	require.Equal(t, "partitions 3", describePartitions(partitions, "b"))
	partitions[5].Waiting = new(int64(2))
	require.Equal(t, "partitions 0-2, 4, 5 (2 waiting), 6-7, strays", describePartitions(partitions, "a"))
}
