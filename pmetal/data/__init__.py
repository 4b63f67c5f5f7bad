"""Files and Hub datasets in, problems out."""
