"""Turns weights into other weights, lazily: dequantizes, merges, fuses and renames them."""
