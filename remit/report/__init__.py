"""A recorded run, laid out for people: `timeline` reads the records, and `page` draws them."""
