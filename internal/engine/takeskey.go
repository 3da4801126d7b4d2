package engine

import "github.com/settle/settle/internal/engine/body"

// TakesKey reports whether a command's body may have this key at its top level.
func (r *Registry) TakesKey(aggregate, command, key string) bool {
	schema := r.Schema(aggregate, command)
	return schema != nil && (schema.Kind != body.Object || schema.Field(key) != nil)
}
