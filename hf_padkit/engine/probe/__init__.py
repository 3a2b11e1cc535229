"""The probe measures which strategies are safe for a model, remembers its verdicts, and picks the fastest."""
