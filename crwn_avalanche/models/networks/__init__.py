"""Methods in which the network itself learns, one experience after another."""
