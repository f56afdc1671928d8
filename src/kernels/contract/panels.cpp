#include "kernels/contract/panels.h"

namespace anygpu::kernels {

PanelReader::PanelReader(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, Side side,
                         const ProductTile& tile, uint32_t width)
    : factor_(side == Side::Left ? contraction.left : contraction.right),
      lines_(side == Side::Left ? tile.rows : tile.columns),
      depth_(tile.depth),
      threads_(tile.threads),
      length_(width),
      streams_(launch, factor_),
      batch_layout_(contraction.shape, axes.batch, streams_.all),
      line_layout_(contraction.shape, side == Side::Left ? axes.rows : axes.columns, streams_.all),
      depth_layout_(contraction.shape, axes.depth, streams_.all),
      of_batch_(launch, batch_layout_),
      of_line_(launch, line_layout_),
      of_depth_(launch, depth_layout_),
      line_count_(launch.count(of_line_.count())) {
  const auto distance = [](const Layout& layout) {
    return layout.strides[0][0] == 0 || layout.sizes[0] == 1 ? INT64_MAX : std::abs(layout.strides[0][0]);
  };
  along_depth_ = launch.specialize(distance(depth_layout_) < distance(line_layout_));
  const Layout& along = along_depth_ ? depth_layout_ : line_layout_;
  vectors_ = !(along_depth_ && contraction.is_ragged_along(contraction.depth));
  if (factor_.decoder == nullptr) {
    vectors_ &= takes_vectors(streams_.all, 0, width, along, along_depth_ ? line_layout_ : depth_layout_,
                              batch_layout_);
    for (size_t i = 1; i < streams_.all.size(); ++i) vectors_ &= along.strides[i][0] == 0;
  } else {
    // Neighbours share their words and their scale, so a thread takes all its elements in one run if it can.
    const AxisList& order = along_depth_ ? axes.depth : side == Side::Left ? axes.rows : axes.columns;
    const uint32_t most = std::min(lines_ * depth_ / threads_, along_depth_ ? depth_ : lines_);
    if (vectors_ && !order.empty()) run_ = run_along(contraction.shape, factor_, order[0], most);
    vectors_ = run_.length >= width;
    run_ = launch.specialize(vectors_ ? run_ : DecodedRun());
    length_ = std::max<uint32_t>(run_.length, width);
  }
  launch.specialize(vectors_);
}

std::vector<PanelReader::Piece> PanelReader::pieces(Value batch, Value first_line) const {
  const Values bases = of_batch_.advance(origins(streams_.all), batch);
  const uint32_t side_by_side = (along_depth_ ? depth_ : lines_) / length_;
  std::vector<Piece> all;
  for (uint32_t first = 0; first < lines_ * depth_ / length_; first += threads_) {
    const Value fast = thread_id() % side_by_side * length_,
                slow = thread_id() / side_by_side + first / side_by_side;
    Piece piece = {along_depth_ ? slow : fast, along_depth_ ? fast : slow, {}};
    const Value last = line_count_ - (vectors_ && !along_depth_ ? length_ : 1);
    for (uint32_t i = 0; i < (along_depth_ ? 1 : access_count()); ++i)
      piece.offsets.push_back(of_line_.advance(bases, min(first_line + piece.line + i, last)));
    all.push_back(piece);
  }
  return all;
}

Value PanelReader::depth_of(const Piece& piece, Value first_depth, uint32_t access) const {
  return first_depth + piece.depth + (along_depth_ ? access : 0);
}

Values PanelReader::locate(const Piece& piece, Value depth, uint32_t access) const {
  Values offsets = piece.offsets[along_depth_ ? 0 : access];
  const Values moves = of_depth_.advance(Values(streams_.all.size(), u32(0)), depth);
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] = offsets[i] + moves[i];
  return offsets;
}

Values PanelReader::decode(const Values& positions, Value valid, Loads& loads) const {
  Values inside;
  for (const Value position : positions) inside.push_back(select(valid, position, 0));
  return decode_run(*factor_.decoder, streams_.decoder_arguments(), loads, run_, inside);
}

Values PanelReader::fetch(const Piece& piece, Value first_depth, Value depth_end) const {
  Values fetched;
  for (uint32_t access = 0; access < access_count(); ++access) {
    const Value depth = depth_of(piece, first_depth, access);
    const Values offsets = locate(piece, depth, access);
    Value valid = depth < depth_end;
    for (size_t i = 0; i < streams_.limits.size(); ++i) valid = valid && offsets[i + 1] < streams_.limits[i];
    Values words;
    if (factor_.decoder == nullptr) {
      words = streams_.all[0].bound.buffer.load_bits(select(valid, offsets[0], 0), vectors_ ? length_ : 1);
    } else {
      // Of this call, only the loads are kept. A second one does the arithmetic.
      Loads loads(factor_.decoder->element.operands);
      decode(offsets, valid, loads);
      words = loads.words();
    }
    fetched.push_back(valid);
    fetched.insert(fetched.end(), words.begin(), words.end());
  }
  return fetched;
}

std::vector<PanelReader::Access> PanelReader::accesses(const Values& fetched) {
  std::vector<Access> all;
  for (const Value x : fetched) x.type() == Type::Bool ? all.push_back({x}) : all.back().words.push_back(x);
  return all;
}

Values PanelReader::decode(const Piece& piece, Value first_depth, uint32_t number,
                           const Access& access) const {
  Loads loads(factor_.decoder->element.operands, access.words);
  return decode(locate(piece, depth_of(piece, first_depth, number), number), access.valid, loads);
}

Values PanelReader::values(const Piece& piece, Value first_depth, const Values& fetched) const {
  Values all;
  for (uint32_t number = 0; Access& access : accesses(fetched)) {
    if (factor_.decoder != nullptr) {
      for (const Value x : decode(piece, first_depth, number++, access))
        all.push_back(select(access.valid, factor_.decoder->rounds ? round_to(factor_.view.dtype, x) : x, 0));
      continue;
    }
    for (Value& word : access.words) word = select(access.valid, word, 0);
    for (const Value x : streams_.all[0].bound.buffer.unpack(access.words, vectors_ ? length_ : 1))
      all.push_back(x);
  }
  return all;
}

Values PanelReader::pairs(const Piece& piece, Value first_depth, const Values& fetched) const {
  Values words;
  for (uint32_t number = 0; Access& access : accesses(fetched)) {
    if (factor_.decoder != nullptr) {
      const auto narrow = factor_.decoder->rounds ? encode_pair : encode_pair_roughly;
      const Values elements = decode(piece, first_depth, number++, access);
      access.words.clear();
      for (size_t i = 0; i < elements.size(); i += 2)
        access.words.push_back(
            narrow(factor_.view.dtype, elements[i], vectors_ ? elements[i + 1] : elements[i]));
    }
    for (const Value word : access.words) words.push_back(select(access.valid, word, 0));
  }
  if (vectors_) return words;
  Values pairs;
  for (size_t i = 0; i < words.size(); i += 2) pairs.push_back((words[i] & 0xffff) | (words[i + 1] << 16));
  return pairs;
}

PanelStream::PanelStream(const PanelReader& reader, const TilePlace& place, Value first_line, bool prefetches)
    : reader_(reader), pieces_(reader.pieces(place.batch, first_line)), depth_end_(place.depth_end) {
  if (!prefetches) return;
  for (const PanelReader::Piece& piece : pieces_)
    fetched_.emplace_back(reader.fetch(piece, place.first_depth, depth_end_));
}

void PanelStream::request(Value first_depth) {
  for (size_t i = 0; i < fetched_.size(); ++i)
    fetched_[i] = reader_.fetch(pieces_[i], first_depth, depth_end_);
}

void PanelStream::for_each(Value first_depth, bool in_pairs, const Visit& visit) const {
  for (size_t number = 0; number < pieces_.size(); ++number) {
    const PanelReader::Piece& piece = pieces_[number];
    const Values fetched =
        fetched_.empty() ? reader_.fetch(piece, first_depth, depth_end_) : fetched_[number];
    const Values all =
        in_pairs ? reader_.pairs(piece, first_depth, fetched) : reader_.values(piece, first_depth, fetched);
    for (uint32_t i = 0; i < all.size(); i += 4) {
      const uint32_t passed = in_pairs ? 2 * i : i;
      visit(piece.line + (along_depth() ? 0 : passed), piece.depth + (along_depth() ? passed : 0),
            Values(&all[i], &all[i] + std::min<size_t>(4, all.size() - i)));
    }
  }
}

}  // namespace anygpu::kernels
