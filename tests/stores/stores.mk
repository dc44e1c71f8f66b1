.PHONY: test-etcd

# Their files' names keep these slow scenarios out of `make test`.
test-etcd: $(VENV)/.ready
	$(BIN)/pytest tests/stores/etcd_*.py $(PYTEST_FLAGS)
