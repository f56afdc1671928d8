# Builds the npm package in build/npm. `make npm` runs this from the project's root, with emscripten on PATH.
OUT := build/npm
OBJECTS := build/wasm
SOURCES := $(filter-out src/lang/spirv%, \
	$(wildcard src/lang/*.cpp src/lang/passes/*.cpp src/math/*.cpp src/kernels/*.cpp src/kernels/*/*.cpp \
		src/ops/*.cpp src/ops/linalg/*.cpp src/web/*.cpp)) \
	$(addprefix src/queue/,fusion.cpp group.cpp alignment.cpp settings.cpp)
FLAGS := -std=c++20 -Oz -fwasm-exceptions -DNDEBUG -Isrc -Wall -Wno-missing-designated-field-initializers

.DELETE_ON_ERROR:

$(OUT)/anygpu.tgz: $(OBJECTS)/binary.js $(wildcard web/package/*.json web/package/src/*.ts web/package/src/*/*.ts) \
		$(wildcard web/*.js web/*.d.ts) docs/javascript.md LICENSE
	rm -rf $(OUT)
	npx --yes --package typescript@$(TYPESCRIPT) tsc --project web/package --outDir $(OUT)/dist
	cp $< $(OUT)/dist/package/src/
	cp web/manifest.d.ts $(OUT)/dist/
	cp web/package/package.json LICENSE $(OUT)/
	cp docs/javascript.md $(OUT)/README.md
	cd $(OUT) && mv "$$(npm pack --silent)" anygpu.tgz

# In a module of its own, so that no bundler has a file to lose.
$(OBJECTS)/binary.js: $(OBJECTS)/core.wasm
	{ printf 'export default "'; gzip -9n < $< | base64 | tr -d '\n'; echo '";'; } > $@

# Above -O1, em++ would run wasm-opt itself, with options that conda-forge's release of it lacks.
# With the first KiB unused, wasm-opt may fold offsets into loads.
$(OBJECTS)/core.wasm: $(SOURCES:%.cpp=$(OBJECTS)/%.o)
	em++ -O1 -fwasm-exceptions -Wl,--strip-all $^ -o $@ --no-entry -sSTANDALONE_WASM -sALLOW_MEMORY_GROWTH \
		-sSTACK_SIZE=1MB -sGLOBAL_BASE=1024 -sFILESYSTEM=0
	wasm-opt -Os --low-memory-unused --zero-filled-memory $@ -o $@

$(OBJECTS)/standard.pch: src/standard.h
	mkdir -p $(@D)
	em++ $(FLAGS) -x c++-header -fpch-instantiate-templates -c $< -o $@

$(OBJECTS)/%.o: %.cpp $(OBJECTS)/standard.pch
	@mkdir -p $(@D)
	em++ $(FLAGS) -include-pch $(OBJECTS)/standard.pch -MMD -MP -c $< -o $@

-include $(SOURCES:%.cpp=$(OBJECTS)/%.d)
