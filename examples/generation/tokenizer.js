// GPT-2's byte-pair encoding, from a tokenizer.json.

const WORD = /'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+/gu;

// The vocabulary spells each byte as a visible letter: itself, or else the next one from 256 on.
let spare = 256;
const LETTERS = Array.from({ length: 256 }, (_, byte) => {
  const isVisible = byte > 32 && (byte < 127 || byte > 160) && byte !== 173;
  return String.fromCharCode(isVisible ? byte : spare++);
});

/** @param {{vocab: Record<string, number>, merges: (string | string[])[]}} model */
export function tokenizer({ vocab, merges }) {
  const ranks = new Map(merges.map((pair, rank) => [[pair].flat().join(" "), rank]));
  const spellings = new Map(Object.entries(vocab).map(([spelling, token]) => [token, spelling]));

  /** @param {string} word */
  function tokensOf(word) {
    const parts = Array.from(new TextEncoder().encode(word), (byte) => LETTERS[byte]);
    for (;;) {
      const pairs = parts.slice(1).map((part, i) => ranks.get(`${parts[i]} ${part}`) ?? Infinity);
      const best = Math.min(...pairs), at = pairs.indexOf(best);
      if (best === Infinity) return parts.map((part) => vocab[part]);
      parts.splice(at, 2, parts[at] + parts[at + 1]);
    }
  }

  return {
    /** @param {string} text */
    encode: (text) => (text.match(WORD) ?? []).flatMap(tokensOf),
    /** @param {number[]} tokens */
    decode(tokens) {
      const letters = tokens.map((token) => spellings.get(token)).join("");
      return new TextDecoder().decode(Uint8Array.from(letters, (letter) => LETTERS.indexOf(letter)));
    },
  };
}
