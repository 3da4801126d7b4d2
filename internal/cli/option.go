package cli

// An Option changes a [Config]. Its method is unexported so that the public
// settle.MainOption, which embeds it, shows nothing of this package.
type Option interface{ apply(*Config) }

// An OptionFunc is a function as an [Option].
type OptionFunc func(*Config)

func (f OptionFunc) apply(config *Config) { f(config) }

// Apply changes config as option says. A nil option changes nothing.
func Apply(option Option, config *Config) {
	if option != nil {
		option.apply(config)
	}
}
