// Finds the tensors that a search means.
"use strict";

// Every word of the query must match. One that is whole somewhere matches only there, so that "conv2" finds
// conv2_block1 and not Conv2DBackpropInput. Any other matches inside words, as "backprop" does.
function searched(tensors, query) {
  const patterns = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const literal = word.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&");
    const whole = new RegExp(`(?<![\\p{L}\\p{N}])${literal}(?![\\p{L}\\p{N}])`, "u");
    return tensors.some((tensor) => whole.test(tensor.words)) ? whole : new RegExp(literal, "u");
  });
  return tensors.filter((tensor) => patterns.every((pattern) => pattern.test(tensor.words)));
}
