"""AdamW and Muon, with moments in fp32, bf16 or 8 bits."""
