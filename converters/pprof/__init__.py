"""pprof's `profile.proto`, which is usually gzipped."""
