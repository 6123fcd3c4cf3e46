"""Tables in, tables out: what can be learnt by reading several captures together."""
