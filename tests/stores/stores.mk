.PHONY: test-etcd

# The file's name keeps these slow scenarios out of `make test`.
test-etcd: $(VENV)/.ready
	$(BIN)/pytest tests/stores/etcd_faults.py $(PYTEST_FLAGS)
