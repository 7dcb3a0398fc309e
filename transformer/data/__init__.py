"""Files, named sets, tokenizers and packed rows."""
