"""The one decoder, of which every text family is a variation."""
