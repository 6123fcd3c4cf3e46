"""The vocabulary that every other part shares: tables, errors and protocols."""
